import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import java.util.Random;
import java.util.TreeMap;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import java.util.zip.GZIPOutputStream;

/** Parses, groups, formats and compresses batches of orders, as a service would. */
public final class Invoices {
  private record Order(String customer, int cents) {
    static Order parse(String line) {
      String[] cells = line.split(", *");
      return new Order(cells[0], Integer.parseInt(cells[1]));
    }
  }

  private Invoices() {}

  private static int respond(Random random) throws IOException {
    Map<String, Integer> totals =
        Stream.generate(() -> "customer-" + random.nextInt(200) + ", " + random.nextInt(9000))
            .limit(1000)
            .map(Order::parse)
            .collect(Collectors.toMap(Order::customer, Order::cents, Integer::sum, TreeMap::new));
    var packed = new ByteArrayOutputStream();
    try (var out = new GZIPOutputStream(packed)) {
      for (Map.Entry<String, Integer> total : totals.entrySet()) {
        String line = String.format("%-16s %8d%n", total.getKey(), total.getValue());
        out.write(line.getBytes(StandardCharsets.UTF_8));
      }
    }
    return packed.size();
  }

  /** Does as many batches as the argument says. */
  public static void main(String[] arguments) throws IOException {
    var random = new Random(1);
    long bytes = 0;
    for (int batch = Integer.parseInt(arguments[0]); batch > 0; batch--) {
      bytes += respond(random);
    }
    System.out.println(bytes);
  }
}
