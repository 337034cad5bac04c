import java.nio.ByteBuffer;
import java.nio.channels.Selector;
import java.util.Random;
import java.util.concurrent.FutureTask;
import java.util.zip.Deflater;
import java.util.zip.Inflater;

/** Uses native memory on new threads, and prints a line for each right result. Ends at a wrong one. */
public final class Compressing {
    private Compressing() {}

    private static boolean roundTrip() throws Exception {
        byte[] bytes = new byte[50_000];
        new Random().nextBytes(bytes);
        ByteBuffer packed = ByteBuffer.allocateDirect(60_000);
        ByteBuffer unpacked = ByteBuffer.allocate(bytes.length);
        Deflater deflater = new Deflater();
        deflater.setInput(bytes);
        deflater.finish();
        deflater.deflate(packed);
        deflater.end();
        Inflater inflater = new Inflater();
        inflater.setInput(packed.flip());
        inflater.inflate(unpacked);
        inflater.end();
        return unpacked.flip().equals(ByteBuffer.wrap(bytes));
    }

    public static void main(String[] arguments) throws Exception {
        try (Selector selector = Selector.open()) {
            while (true) {
                FutureTask<Boolean> task = new FutureTask<>(Compressing::roundTrip);
                new Thread(task).start();
                long start = System.nanoTime();
                selector.select(5);
                if (System.nanoTime() - start < 5_000_000 || !task.get()) {
                    System.exit(1);
                }
                System.out.println("right");
            }
        }
    }
}
