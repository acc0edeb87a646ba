package bidder;

import static java.nio.charset.StandardCharsets.UTF_8;

import ai.onnxruntime.OrtException;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.file.Path;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;

/** Answers auctions, one JSON object a line, on several threads. Each answer has its auction's "id". */
public final class Main {
  private static final ObjectMapper JSON = new ObjectMapper();

  public static void main(String[] args) throws Exception {
    Bidder bidder = new Bidder(Path.of(args[0]));
    var watcher = Executors.newSingleThreadScheduledExecutor();
    watcher.scheduleWithFixedDelay(() -> refresh(bidder), 250, 250, TimeUnit.MILLISECONDS);

    var workers = Executors.newFixedThreadPool(8);
    new BufferedReader(new InputStreamReader(System.in, UTF_8))
        .lines()
        .forEach(line -> workers.execute(() -> System.out.println(answer(bidder, line))));
    workers.shutdown();
    watcher.shutdown();
  }

  private static void refresh(Bidder bidder) {
    try {
      bidder.refresh();
    } catch (IOException | OrtException | RuntimeException e) {
      System.err.println("The old model stays: " + e);
    }
  }

  private static ObjectNode answer(Bidder bidder, String line) {
    ObjectNode answer = JSON.createObjectNode();
    try {
      ObjectNode request = JSON.readValue(line, ObjectNode.class);
      answer.set("id", request.remove("id"));
      Bidder.Scores scores = bidder.score(JSON.treeToValue(request, Bidder.Auction.class));
      answer.putPOJO("snapshot", scores.snapshot());
      scores.outputs().forEach((name, own) -> answer.putPOJO(name, own.length > 0 && Float.isNaN(own[0]) ? null : own));
    } catch (IOException | OrtException | RuntimeException e) {
      answer.put("error", e.getMessage());
    }
    return answer;
  }
}
