import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.OutputStream;
import java.net.HttpURLConnection;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.util.zip.DeflaterOutputStream;
import java.util.zip.GZIPOutputStream;

/**
 * Posts its standard input to a URL in each way that the JDK offers, and prints "way status answer" for each. Then it
 * asks a second URL to choose.
 */
public class Bidder {
    private static final HttpClient CLIENT = HttpClient.newHttpClient();

    public static void main(String[] arguments) throws Exception {
        URI url = URI.create(arguments[0]);
        byte[] body = System.in.readAllBytes();
        send("plain", post(url, body));
        send("again", post(url, body));
        var stream = BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(body));
        send("chunked", HttpRequest.newBuilder(url).POST(stream));
        send("continue", post(url, body).expectContinue(true));

        var gzip = new ByteArrayOutputStream();
        write(new GZIPOutputStream(gzip), body);
        send("gzip", post(url, gzip.toByteArray()).header("Content-Encoding", "gzip"));
        var deflate = new ByteArrayOutputStream();
        write(new DeflaterOutputStream(deflate), body);
        send("deflate", post(url, deflate.toByteArray()).header("Content-Encoding", "deflate"));

        var connection = (HttpURLConnection) url.toURL().openConnection();
        connection.setDoOutput(true);
        write(connection.getOutputStream(), body);
        print("HttpURLConnection", connection.getResponseCode(), new String(connection.getInputStream().readAllBytes()));

        String auction = "{\"seed\": " + Long.MIN_VALUE + ", " + new String(body, UTF_8).substring(1);
        send("choose", post(URI.create(arguments[1]), auction.getBytes(UTF_8)));
    }

    private static HttpRequest.Builder post(URI url, byte[] body) {
        return HttpRequest.newBuilder(url).POST(BodyPublishers.ofByteArray(body));
    }

    private static void send(String way, HttpRequest.Builder request) throws Exception {
        var response = CLIENT.send(request.build(), BodyHandlers.ofString());
        print(way, response.statusCode(), response.body());
    }

    private static void write(OutputStream stream, byte[] body) throws Exception {
        try (stream) {
            stream.write(body);
        }
    }

    private static void print(String way, int status, String answer) {
        System.out.printf("%s %d %s%n", way, status, answer);
    }
}
