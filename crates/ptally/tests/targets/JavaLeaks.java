import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.zip.Deflater;

/** Keeps Deflaters, or given the path of java_leaks.c's library, native memory of three kinds. */
public final class JavaLeaks {
  private static final List<Object> KEPT = new ArrayList<>();

  private JavaLeaks() {}

  private static native void take(int bytes);

  private static void compress() {
    KEPT.add(new Deflater()); // 200 Deflaters
  }

  private static void buffer() {
    KEPT.add(ByteBuffer.allocateDirect(1000)); // 20,000 buffers
  }

  private static void call(int turn) {
    if (turn % 4 == 0) {
      take(500); // 5,000 calls
    } else {
      take(500); // 15,000 calls
    }
  }

  /** Leaks. */
  @SuppressWarnings("restricted")
  public static void main(String[] arguments) {
    if (arguments.length == 0) {
      for (int turn = 0; turn < 1500; turn++) {
        compress();
      }
      return;
    }
    System.load(arguments[0]);
    for (int turn = 0; turn < 20_000; turn++) {
      buffer();
      call(turn);
      if (turn % 100 == 0) {
        compress();
      }
    }
  }
}
