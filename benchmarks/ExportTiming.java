import bidder.Bidder;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.nio.file.Path;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicBoolean;

/** Drives the bidder of docs/java for export.py. Arguments: a model, and a JSON array of auctions. */
public class ExportTiming {
  record Load(long auctions, long failed, double slowest) {}

  public static void main(String[] args) throws Exception {
    var auctions = new ObjectMapper().readValue(Path.of(args[1]).toFile(), Bidder.Auction[].class);
    long started = System.nanoTime();
    Bidder bidder = new Bidder(Path.of(args[0]));
    System.out.println(secondsSince(started));
    for (Scanner orders = new Scanner(System.in); orders.hasNext(); ) {
      String order = orders.next();
      System.out.println(order.equals("swap") ? swap(bidder, auctions) : score(bidder, auctions, Double.parseDouble(order)));
    }
  }

  /** Gives the auctions that one thread scored in so many seconds. */
  static String score(Bidder bidder, Bidder.Auction[] auctions, double seconds) throws Exception {
    int done = 0;
    for (long started = System.nanoTime(); secondsSince(started) < seconds; done++) {
      bidder.score(auctions[done % auctions.length]);
    }
    return "" + done;
  }

  /** Refreshes while two threads score. Gives its seconds, the auctions, those that failed, and the slowest's seconds. */
  static String swap(Bidder bidder, Bidder.Auction[] auctions) throws Exception {
    var stopping = new AtomicBoolean();
    Callable<Load> load = () -> {
      int done = 0, failed = 0;
      double slowest = 0;
      for (; !stopping.get(); done++) {
        long started = System.nanoTime();
        try {
          bidder.score(auctions[done % auctions.length]);
        } catch (Exception e) {
          failed++;
        }
        slowest = Math.max(slowest, secondsSince(started));
      }
      return new Load(done, failed, slowest);
    };
    var threads = Executors.newFixedThreadPool(2);
    var loads = List.of(threads.submit(load), threads.submit(load));
    Thread.sleep(300);
    long started = System.nanoTime();
    bidder.refresh();
    double seconds = secondsSince(started);
    Thread.sleep(700);
    stopping.set(true);
    threads.shutdown();
    Load one = loads.get(0).get(), other = loads.get(1).get();
    return seconds + " " + (one.auctions + other.auctions) + " " + (one.failed + other.failed) + " " + Math.max(one.slowest, other.slowest);
  }

  static double secondsSince(long started) {
    return (System.nanoTime() - started) / 1e9;
  }
}
