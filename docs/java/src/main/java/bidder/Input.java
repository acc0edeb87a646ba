package bidder;

import ai.onnxruntime.OnnxJavaType;
import bidder.Bidder.Auction;
import com.fasterxml.jackson.databind.JsonNode;
import java.util.Arrays;
import java.util.List;
import java.util.Map;

/** One of the graph's inputs: a side's categories, numbers or lists. */
record Input(String name, List<Field> fields, boolean isContext, boolean isNumbers, boolean isLists) {
  /** A number is held as the bits of its double. */
  record Cells(String name, OnnxJavaType type, long[] shape, long[] values) {}

  static Input of(String name, JsonNode metadata, int spelling) {
    JsonNode names = metadata.required(name.replaceFirst("s$", "") + "_fields");
    List<Field> fields = names.valueStream().map(field -> new Field(field.asText(), spelling)).toList();
    return new Input(name, fields, name.startsWith("context"), name.endsWith("_numbers"), name.endsWith("_lists"));
  }

  Cells encode(Auction auction) {
    List<? extends Map<String, ?>> rows = isContext ? List.of(auction.features()) : auction.candidates();
    int length = isLists ? 0 : 1;
    if (isLists) {
      for (Map<String, ?> row : rows) {
        for (Field field : fields) length = Math.max(length, field.members(value(field, row, auction)).size());
      }
    }
    long[] values = new long[rows.size() * fields.size() * length];
    int start = 0;
    for (Map<String, ?> row : rows) {
      for (Field field : fields) {
        Object value = value(field, row, auction);
        if (isLists) {
          int at = start;
          for (Object member : field.members(value)) values[at++] = field.key(member);
        } else {
          values[start] = isNumbers ? Double.doubleToLongBits(field.number(value)) : field.key(value);
        }
        start += length;
      }
    }
    long[] shape = {rows.size(), fields.size(), length};
    shape = Arrays.copyOfRange(shape, isContext ? 1 : 0, isLists ? 3 : 2);
    return new Cells(name, isNumbers ? OnnxJavaType.DOUBLE : OnnxJavaType.INT64, shape, values);
  }

  /** A candidate's value replaces the context's, even if it is null. */
  private static Object value(Field field, Map<String, ?> row, Auction auction) {
    Object own = row.get(field.name());
    return own != null || row.containsKey(field.name()) ? own : auction.features().get(field.name());
  }
}
