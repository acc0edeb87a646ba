package bidder;

import ai.onnxruntime.OrtException;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.ReadWriteLock;
import java.util.concurrent.locks.ReentrantReadWriteLock;

/** Scores auctions with the last good file that it found at a path. Share one among all threads. */
public final class Bidder {
  /** Each key is a field's whole name, such as "device.os" or "hour(ts)". */
  public record Auction(Map<String, ?> features, List<? extends Map<String, ?>> candidates) {}

  public record Snapshot(String model, long version, double created) {}

  /** Each output, such as "ctr", has a number for each candidate. "cvr" is NaN while it is not fit to bid on. */
  public record Scores(Snapshot snapshot, Map<String, float[]> outputs) {}

  private record Loaded(Model model, Object stamp, ReadWriteLock inUse) {}

  private final Path file;
  private volatile Loaded current;

  public Bidder(Path file) throws IOException, OrtException {
    this.file = file;
    refresh();
  }

  public Scores score(Auction auction) throws OrtException {
    Loaded loaded;
    do {
      loaded = current;
    } while (!loaded.inUse().readLock().tryLock()); // fails only if that model has just been replaced
    try {
      return loaded.model().score(auction);
    } finally {
      loaded.inUse().readLock().unlock();
    }
  }

  /** Loads the file if it has changed, while auctions go on. If this throws, the old model stays. */
  public synchronized void refresh() throws IOException, OrtException {
    Object stamp = Files.readAttributes(file, "fileKey,lastModifiedTime,size");
    Loaded old = current;
    if (old != null && old.stamp().equals(stamp)) return;
    current = new Loaded(Model.load(file), stamp, new ReentrantReadWriteLock());
    if (old != null) {
      old.inUse().writeLock().lock(); // waits for its last auctions, and is never released
      old.model().close();
    }
  }
}
