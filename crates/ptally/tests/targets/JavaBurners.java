import java.io.IOException;
import java.lang.management.ManagementFactory;

/**
 * Two callers that burn CPU 3:1, for as many milliseconds of CPU time as the first argument says.
 * With a second argument it first waits for a line.
 */
public final class JavaBurners {
  private static long sink;

  private JavaBurners() {}

  private static long spin(long value, long turns) {
    for (long turn = 0; turn < turns; turn++) {
      value = (value ^ value >>> 13) * 6364136223846793005L + turn;
    }
    return value;
  }

  private static long heavy(long value, long turns) {
    return spin(value, 3 * turns);
  }

  private static long light(long value, long turns) {
    return spin(value, turns);
  }

  private static void round(long turns) {
    sink = light(heavy(sink, turns), turns);
  }

  private static void measured(long nanos, long turns) {
    var threads = ManagementFactory.getThreadMXBean();
    long end = threads.getCurrentThreadCpuTime() + nanos;
    while (threads.getCurrentThreadCpuTime() < end) {
      round(turns);
    }
  }

  /** Runs the burners. */
  public static void main(String[] arguments) throws IOException {
    for (int warming = 0; warming < 30_000; warming++) {
      round(3);
    }
    if (arguments.length > 1) {
      System.out.println("ready");
      System.in.read();
    }
    boolean isInterpreted = System.getProperty("java.vm.info").contains("interpreted");
    measured(Long.parseLong(arguments[0]) * 1_000_000, isInterpreted ? 200_003 : 2_000_003);
  }
}
