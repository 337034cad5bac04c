import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.util.function.IntConsumer;
import java.util.stream.IntStream;

/** Writes its own stack trace to a file, one to a line and a call, from code of every kind. */
public final class JavaLines {
  private static FileOutputStream out;
  private static Shape shape = new Shape();

  private JavaLines() {}

  private static byte[] trace() {
    var text = new StringBuilder();
    StackTraceElement[] frames = new Throwable().getStackTrace();
    for (int index = 1; index < frames.length; index++) {
      StackTraceElement frame = frames[index];
      if (frame.getLineNumber() > 0) {
        text.append(frame.getClassName()).append('.').append(frame.getMethodName());
        text.append(':').append(frame.getLineNumber()).append(' ');
      }
    }
    return text.append('\n').toString().getBytes(StandardCharsets.UTF_8);
  }

  /** Reports on every 4,000th turn. */
  public static void probe(int turn) {
    try {
      if (turn % 4000 == 0) {
        out.write(trace());
      }
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  private static void either(int turn) {
    if (turn % 3 == 0) {
      probe(turn);
    } else {
      recurse(turn, turn % 7);
    }
  }

  private static synchronized void recurse(int turn, int depth) {
    if (depth == 0) {
      shape.draw(turn);
    } else {
      recurse(turn, depth - 1);
    }
  }

  private static class Shape {
    void draw(int turn) {
      if (turn == 39_998) {
        // Compiled frames that count on there being one shape are deoptimized where they stand.
        shape = Late.make();
        probe(0);
      }
      probe(turn);
    }
  }

  private static final class Late extends Shape {
    static Shape make() {
      return new Late();
    }

    @Override
    void draw(int turn) {
      probe(turn);
    }
  }

  /** Is loaded under one name after another, each time where the last was unloaded. */
  public static final class Plugin0 implements IntConsumer {
    /** Makes one. */
    public Plugin0() {}

    @Override
    public void accept(int turn) {
      probe(turn);
    }
  }

  private static final class Loader extends ClassLoader {
    Class<?> plugin(int number) throws IOException {
      try (InputStream file = JavaLines.class.getResourceAsStream("JavaLines$Plugin0.class")) {
        String text = new String(file.readAllBytes(), StandardCharsets.ISO_8859_1);
        text = text.replace("Plugin0", "Plugin" + number);
        byte[] bytes = text.getBytes(StandardCharsets.ISO_8859_1);
        return defineClass(null, bytes, 0, bytes.length);
      }
    }
  }

  private static void runPlugin(int number) throws IOException, ReflectiveOperationException {
    var plugin = (IntConsumer) new Loader().plugin(number).getConstructor().newInstance();
    for (int turn = 0; turn <= 8000; turn++) {
      plugin.accept(turn);
    }
  }

  /** Writes to the file that the argument names. */
  public static void main(String[] arguments) throws Exception {
    out = new FileOutputStream(arguments[0]);
    IntStream.range(0, 48_000).forEach(turn -> either(turn));
    JavaLines.class.getMethod("probe", int.class).invoke(null, 0);
    for (int number = 1; number <= 5; number++) {
      runPlugin(number);
      System.gc();
      Thread.sleep(20);
    }
    Thread thread = new Thread(() -> recurse(0, 600));
    thread.start();
    thread.join();
  }
}
