import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.lang.management.MemoryPoolMXBean;
import java.lang.management.MemoryType;
import java.util.ArrayList;
import java.util.List;

/** Keeps half of what it makes, prints the JVM's own figures, and waits. */
final class HeldObjects {
    private static final List<long[][]> KEPT = new ArrayList<>();

    private HeldObjects() {}

    public static void main(String[] arguments) throws IOException {
        for (int number = 0; number < 8000; number++) {
            long[][] rows = new long[100][16];
            if (number % 2 == 0) {
                KEPT.add(rows);
            }
        }
        List<MemoryPoolMXBean> pools = ManagementFactory.getMemoryPoolMXBeans();
        System.gc();
        long heap = 0;
        long metadata = 0;
        for (MemoryPoolMXBean pool : pools) {
            if (pool.getType() == MemoryType.HEAP) {
                heap += pool.getUsage().getUsed();
            } else if (pool.getName().equals("Metaspace")) {
                metadata = pool.getUsage().getCommitted();
            }
        }
        // Joining strings with + would load classes after the figures were taken.
        StringBuilder truth = new StringBuilder("{\"heap_used\": ").append(heap);
        System.out.println(truth.append(", \"metadata\": ").append(metadata).append('}'));
        System.in.read();
    }
}
