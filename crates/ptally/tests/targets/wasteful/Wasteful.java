import java.lang.management.BufferPoolMXBean;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/** Wastes memory in the way that its argument names, prints 0, and waits for its input to end. */
public class Wasteful {
    static final List<Object> kept = new ArrayList<>();
    static volatile Object garbage;

    static void keep(int mebibytes) {
        for (int i = 0; i < mebibytes * 16; i++) {
            kept.add(new byte[64 << 10]);
        }
    }

    /** Frees native memory between blocks that stay. Another thread frees a dropped buffer. */
    static void nativeHoles() throws InterruptedException {
        var buffers = new ArrayList<ByteBuffer>();
        for (int i = 0; i < 4000; i++) {
            buffers.add(ByteBuffer.allocateDirect(30000));
        }
        for (int i = 199; i < buffers.size(); i += 200) {
            kept.add(buffers.get(i));
        }
        buffers.clear();
        System.gc();
        for (var pool : ManagementFactory.getPlatformMXBeans(BufferPoolMXBean.class)) {
            while (pool.getCount() > 25) {
                Thread.sleep(10);
            }
        }
    }

    public static void main(String[] args) throws Exception {
        keep(8);
        switch (args[0]) {
            case "native" -> nativeHoles();
            case "live" -> keep(100);
            case "burst" -> {
                keep(230);
                kept.subList(128, kept.size()).clear();
                System.gc();
            }
            case "churn" -> {
                for (int i = 0; i < 50000; i++) {
                    garbage = new byte[64 << 10];
                }
            }
            default -> { }
        }
        System.out.println(0);
        System.in.read();
    }
}
