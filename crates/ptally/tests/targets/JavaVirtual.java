import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

/** Burns CPU in a virtual thread, before and after it yields. It runs from JDK 21 on. */
public final class JavaVirtual {
  private static long sink;

  private JavaVirtual() {}

  private static void burn() {
    for (long turn = 0; turn < 100_000_000; turn++) {
      sink = (sink ^ sink >>> 13) * 6364136223846793005L + turn;
    }
  }

  private static void resumed() {
    burn();
  }

  private static void descend(int depth) {
    if (depth > 0) {
      descend(depth - 1);
    } else {
      burn();
      Thread.yield();
      resumed();
    }
  }

  /** Runs the thread. */
  public static void main(String[] arguments) throws Exception {
    Object threads = Executors.class.getMethod("newVirtualThreadPerTaskExecutor").invoke(null);
    ((ExecutorService) threads).submit(() -> descend(100)).get();
  }
}
