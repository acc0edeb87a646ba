package bidder;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.core.io.NumberOutput;
import java.math.BigDecimal;
import java.math.BigInteger;
import java.text.Normalizer;
import java.util.Collection;
import java.util.List;
import java.util.Locale;
import java.util.regex.Pattern;
import net.jpountz.xxhash.XXHash64;
import net.jpountz.xxhash.XXHashFactory;

/** Turns one field's raw values into what the graph takes. */
record Field(String name, long seed, int spelling) {
  private static final XXHash64 XXH64 = XXHashFactory.fastestJavaInstance().hash64();
  private static final String SPACE = "[\\t-\\r \\u00a0\\u2000-\\u200b\\u202f\\u205f\\u3000\\ufeff]";
  private static final Pattern PADDING = Pattern.compile("\\A" + SPACE + "+|(?<!" + SPACE + ")" + SPACE + "++\\z");
  private static final Pattern DECIMAL_COMMA = Pattern.compile("-?[0-9]+,[0-9]+");
  private static final Pattern ONE_ZERO = Pattern.compile("-?[0-9]+\\.0");
  private static final Pattern ZEROS = Pattern.compile("-?[0-9]+\\.0+");

  Field(String name, int spelling) {
    this(name, hash(name.getBytes(UTF_8), 0), spelling);
  }

  long key(Object value) {
    String text = text(value);
    byte[] bytes = text.getBytes(UTF_8);
    return hash(isPlain(bytes) && !isTruth(text) ? bytes : spell(text).getBytes(UTF_8), seed);
  }

  double number(Object value) {
    if (value == null) return Double.NaN;
    if (value instanceof Number number && !Double.isInfinite(number.doubleValue())) return number.doubleValue();
    throw new IllegalArgumentException(name + " takes a finite number");
  }

  Collection<?> members(Object value) {
    if (value == null) return List.of();
    if (value instanceof Collection<?> members) return members;
    throw new IllegalArgumentException(name + " takes a list");
  }

  private static long hash(byte[] bytes, long seed) {
    return XXH64.hash(bytes, 0, bytes.length, seed);
  }

  private String text(Object value) {
    if (value instanceof String text) return text;
    if (value == null) return "";
    if (value instanceof Long || value instanceof Integer || value instanceof BigInteger || value instanceof Boolean) {
      return value.toString();
    }
    if (value instanceof Number number && Double.isFinite(number.doubleValue())) return digits(number.doubleValue());
    throw new IllegalArgumentException(name + " takes a text, a finite number or a boolean");
  }

  private static String digits(double number) {
    if (number == 0) return 1 / number < 0 ? "-0" : "0";
    if (number == Math.rint(number)) return new BigDecimal(number).toPlainString();
    // Before Java 19, Double.toString does not always give the fewest digits.
    BigDecimal fewest = new BigDecimal(NumberOutput.toString(number, true)).stripTrailingZeros();
    if (Math.abs(number) >= 1e-4) return fewest.toPlainString();
    int places = fewest.scale() - fewest.precision() + 1;
    return fewest.movePointRight(places).toPlainString() + (places < 10 ? "e-0" : "e-") + places;
  }

  /** True of most IDs, which then need no rule. A byte that is not ASCII is negative. */
  private static boolean isPlain(byte[] text) {
    for (byte c : text) {
      if (c <= '.' && (c <= ' ' || c == ',' || c == '.' && text[text.length - 1] == '0')) return false;
    }
    return true;
  }

  private static boolean isTruth(String text) {
    return text.equalsIgnoreCase("true") || text.equalsIgnoreCase("false");
  }

  private String spell(String text) {
    if (spelling >= 2) {
      text = PADDING.matcher(text).replaceAll("");
      String lower = text.toLowerCase(Locale.ROOT);
      if (lower.equals("true") || lower.equals("false")) return lower;
    }
    if (spelling >= 3 && text.codePointCount(0, text.length()) <= 256) {
      if (DECIMAL_COMMA.matcher(text).matches() && !text.endsWith(",000")) text = text.replace(',', '.');
      text = Normalizer.normalize(text, Normalizer.Form.NFC);
    }
    return (spelling >= 2 ? ZEROS : ONE_ZERO).matcher(text).matches() ? text.substring(0, text.indexOf('.')) : text;
  }
}
