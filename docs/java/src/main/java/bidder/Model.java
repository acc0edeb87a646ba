package bidder;

import static com.fasterxml.jackson.databind.DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES;

import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OnnxValue;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import bidder.Bidder.Auction;
import bidder.Bidder.Scores;
import bidder.Bidder.Snapshot;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeSet;
import java.util.stream.Stream;

/** One exported file, which has passed its test vectors. Any number of threads may score with it. */
final class Model implements AutoCloseable {
  private static final ObjectMapper JSON = new ObjectMapper().disable(FAIL_ON_UNKNOWN_PROPERTIES);
  private static final OrtEnvironment RUNTIME = OrtEnvironment.getEnvironment();
  // The runtime reads a direct buffer in place. Given an array, it would allocate one for each call.
  private static final ThreadLocal<ByteBuffer> BUFFER = ThreadLocal.withInitial(() -> ByteBuffer.allocateDirect(0));

  private final OrtSession session;
  private final List<Input> inputs = new ArrayList<>();
  private final Map<String, Integer> places = new HashMap<>(); // in a row of values, the candidates' fields first
  private int candidateFields;
  private final Snapshot snapshot;

  static Model load(Path file) throws IOException, OrtException {
    try (var options = new OrtSession.SessionOptions()) {
      options.setIntraOpNumThreads(1);
      OrtSession session = RUNTIME.createSession(file.toString(), options);
      try {
        return new Model(session);
      } catch (IOException | OrtException | RuntimeException e) {
        session.close();
        throw e;
      }
    }
  }

  private Model(OrtSession session) throws IOException, OrtException {
    this.session = session;
    ObjectNode metadata = JSON.createObjectNode();
    for (var entry : session.getMetadata().getCustomMetadata().entrySet()) {
      metadata.set(entry.getKey(), JSON.readTree(entry.getValue()));
    }
    int spelling = metadata.required("spelling").asInt();
    if (spelling > 3) throw new IOException("spelling " + spelling + " is newer than this bidder");
    for (String name : new TreeSet<>(session.getInputNames())) { // "candidate" sorts before "context"
      JsonNode names = metadata.required(name.replaceFirst("s$", "") + "_fields");
      List<Field> fields = names.valueStream().map(field -> new Field(field.asText(), spelling)).toList();
      Input input = new Input(name, fields, places.size());
      inputs.add(input);
      fields.forEach(field -> places.put(field.name().intern(), places.size()));
      if (!input.isContext()) candidateFields = places.size();
    }
    snapshot = JSON.treeToValue(metadata, Snapshot.class);
    check(metadata.required("vectors"), spelling);
  }

  Scores score(Auction auction) throws OrtException {
    List<Object[]> rows = rowsOf(auction);
    List<Input.Cells> encoded = new ArrayList<>();
    int bytes = 0;
    for (Input input : inputs) {
      Input.Cells cells = input.encode(rows);
      encoded.add(cells);
      bytes += Long.BYTES * cells.values().length;
    }
    if (BUFFER.get().capacity() < bytes) BUFFER.set(ByteBuffer.allocateDirect(2 * bytes));

    Map<String, OnnxTensor> tensors = new HashMap<>();
    try {
      int start = 0;
      for (Input.Cells cells : encoded) {
        ByteBuffer part = BUFFER.get().slice(start, Long.BYTES * cells.values().length).order(ByteOrder.nativeOrder());
        part.asLongBuffer().put(cells.values());
        start += part.capacity();
        tensors.put(cells.name(), OnnxTensor.createTensor(RUNTIME, part, cells.shape(), cells.type()));
      }
      try (OrtSession.Result result = session.run(tensors)) {
        Map<String, float[]> outputs = new HashMap<>();
        for (var output : result) outputs.put(output.getKey(), (float[]) output.getValue().getValue());
        return new Scores(snapshot, outputs);
      }
    } finally {
      OnnxValue.close(tensors);
    }
  }

  /** The context's values, and then each candidate's, which replace the context's even if they are null. */
  private List<Object[]> rowsOf(Auction auction) {
    List<Object[]> rows = new ArrayList<>(1 + auction.candidates().size());
    rows.add(filled(new Object[places.size()], auction.features()));
    for (var candidate : auction.candidates()) rows.add(filled(Arrays.copyOf(rows.get(0), candidateFields), candidate));
    return rows;
  }

  private Object[] filled(Object[] row, Map<String, ?> values) {
    values.forEach((name, value) -> {
      Integer place = places.get(name);
      if (place == null) return;
      if (place >= row.length) {
        throw new IllegalArgumentException("a candidate has " + name + ", which is not among --candidate-fields");
      }
      row[place] = value;
    });
    return row;
  }

  private void check(JsonNode vectors, int spelling) throws IOException, OrtException {
    for (JsonNode vector : vectors.required("values")) {
      Field field = new Field(vector.get("field").asText(), spelling);
      long key = field.key(JSON.treeToValue(vector.get("value"), Object.class));
      expect(key == vector.get("key").asLong(), "the key of " + vector.get("value"));
    }
    double tolerance = vectors.required("relative_tolerance").asDouble();
    for (JsonNode vector : vectors.required("auctions")) {
      Auction auction = JSON.treeToValue(vector, Auction.class);
      for (Input input : inputs) {
        long[] wanted = leaves(vector.get("inputs").get(input.name()))
            .mapToLong(leaf -> input.isNumbers() ? Double.doubleToLongBits(leaf.asDouble(Double.NaN)) : leaf.asLong())
            .toArray();
        expect(Arrays.equals(input.encode(rowsOf(auction)).values(), wanted), "the input " + input.name());
      }
      Map<String, float[]> outputs = score(auction).outputs();
      for (var output : vector.get("outputs").properties()) {
        for (int i = 0; i < auction.candidates().size(); i++) {
          double found = outputs.get(output.getKey())[i], wanted = output.getValue().get(i).asDouble(Double.NaN);
          boolean isClose = Double.isNaN(wanted) ? Double.isNaN(found) : Math.abs(found - wanted) <= tolerance * wanted;
          expect(isClose, "the output " + output.getKey());
        }
      }
    }
  }

  private static Stream<JsonNode> leaves(JsonNode node) {
    return node.isArray() ? node.valueStream().flatMap(Model::leaves) : Stream.of(node);
  }

  private static void expect(boolean holds, String what) throws IOException {
    if (!holds) throw new IOException(what + " differs from the test vectors");
  }

  @Override
  public void close() throws OrtException {
    session.close();
  }
}
