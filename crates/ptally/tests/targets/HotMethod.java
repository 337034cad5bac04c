import java.lang.management.ManagementFactory;

/** Spends most of a second in one method, which the JVM compiles. */
public final class HotMethod {
    private static volatile int sink;

    private static int churn(int rounds) {
        int sum = 0;
        for (int i = 0; i < rounds; i++) {
            sum = sum * 31 + (i ^ sum >> 3);
        }
        return sum;
    }

    public static void main(String[] arguments) {
        var threads = ManagementFactory.getThreadMXBean();
        long end = threads.getCurrentThreadCpuTime() + 800_000_000L;
        while (threads.getCurrentThreadCpuTime() < end) {
            sink = churn(100_000);
        }
    }
}
