package bidder;

import ai.onnxruntime.OnnxJavaType;
import java.util.Arrays;
import java.util.List;

/** One of the graph's inputs: a side's categories, numbers or lists. Its fields begin at `first` in a row of values. */
record Input(String name, List<Field> fields, int first) {
  /** A number is held as the bits of its double. */
  record Cells(String name, OnnxJavaType type, long[] shape, long[] values) {}

  boolean isContext() {
    return name.startsWith("context");
  }

  boolean isNumbers() {
    return name.endsWith("_numbers");
  }

  /** The first row is the context's, and the others are the candidates'. */
  Cells encode(List<Object[]> allRows) {
    List<Object[]> rows = isContext() ? allRows.subList(0, 1) : allRows.subList(1, allRows.size());
    boolean isNumbers = isNumbers(), isLists = name.endsWith("_lists");
    int length = isLists ? 0 : 1;
    if (isLists) {
      for (Object[] row : rows) {
        for (int i = 0; i < fields.size(); i++) length = Math.max(length, fields.get(i).members(row[first + i]).size());
      }
    }
    long[] values = new long[rows.size() * fields.size() * length];
    int start = 0;
    for (Object[] row : rows) {
      for (int i = 0; i < fields.size(); i++, start += length) {
        Field field = fields.get(i);
        Object value = row[first + i];
        if (isLists) {
          int at = start;
          for (Object member : field.members(value)) values[at++] = field.key(member);
        } else {
          values[start] = isNumbers ? Double.doubleToLongBits(field.number(value)) : field.key(value);
        }
      }
    }
    long[] shape = {rows.size(), fields.size(), length};
    shape = Arrays.copyOfRange(shape, isContext() ? 1 : 0, isLists ? 3 : 2);
    return new Cells(name, isNumbers ? OnnxJavaType.DOUBLE : OnnxJavaType.INT64, shape, values);
  }
}
