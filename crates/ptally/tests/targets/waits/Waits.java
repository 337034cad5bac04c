import java.util.concurrent.CountDownLatch;

/** Waits in known ways, and prints the nanoseconds that it measured in each method. */
final class Waits {
    private static final Object HELD = new Object();
    private static final CountDownLatch DONE = new CountDownLatch(1);

    private interface Wait {
        void run() throws InterruptedException;
    }

    private static void in_nap() throws InterruptedException {
        Thread.sleep(1500);
    }

    private static void in_contended() {
        synchronized (HELD) {
            HELD.notifyAll();
        }
    }

    private static void in_signalled() throws InterruptedException {
        DONE.await();
    }

    private static void timed(String name, Wait wait) {
        long start = System.nanoTime();
        try {
            wait.run();
        } catch (InterruptedException e) {
            throw new IllegalStateException(e);
        }
        long nanos = System.nanoTime() - start;
        System.out.println(name + " " + nanos);
    }

    public static void main(String[] args) {
        synchronized (HELD) {
            new Thread(() -> timed("in_contended", Waits::in_contended)).start();
            new Thread(() -> timed("in_signalled", Waits::in_signalled)).start();
            timed("in_nap", Waits::in_nap);
        }
        DONE.countDown();
    }
}
