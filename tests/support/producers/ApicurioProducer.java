import com.google.protobuf.DescriptorProtos.FileDescriptorProto;
import com.google.protobuf.Descriptors.FileDescriptor;
import com.google.protobuf.DynamicMessage;
import io.apicurio.registry.serde.avro.AvroKafkaSerializer;
import io.apicurio.registry.serde.protobuf.ProtobufKafkaSerializer;
import java.util.HexFormat;
import java.util.Map;
import java.util.Scanner;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.io.DecoderFactory;
import org.apache.kafka.common.header.internals.RecordHeaders;
import org.apache.kafka.common.serialization.Serializer;

/** Reads lines of "format option schema payload", and prints each as "message" with its value and headers, in hex. */
public class ApicurioProducer {
    static final HexFormat HEX = HexFormat.of();

    @SuppressWarnings({"rawtypes", "unchecked"})
    public static void main(String[] arguments) throws Exception {
        for (var lines = new Scanner(System.in); lines.hasNextLine(); ) {
            String[] words = lines.nextLine().split(" ", -1);
            byte[] schema = HEX.parseHex(words[2]), payload = HEX.parseHex(words[3]);
            Serializer serializer;
            Object value;
            if (words[0].equals("AVRO")) {
                var reader = new GenericDatumReader<>(new Schema.Parser().parse(new String(schema)));
                value = reader.read(null, DecoderFactory.get().binaryDecoder(payload, null));
                serializer = new AvroKafkaSerializer<>();
            } else {
                var file = FileDescriptor.buildFrom(FileDescriptorProto.parseFrom(schema), new FileDescriptor[0]);
                value = DynamicMessage.parseFrom(file.findMessageTypeByName("Event"), payload);
                serializer = new ProtobufKafkaSerializer<>();
            }
            boolean inPayload = words[1].equals("payload");
            serializer.configure(Map.of(
                "apicurio.registry.url", arguments[0],
                "apicurio.registry.auto-register", "true",
                "apicurio.registry.use-id", inPayload ? "contentId" : words[1],
                "apicurio.registry.headers.enabled", String.valueOf(!inPayload),
                "apicurio.registry.as-confluent", String.valueOf(inPayload)), false);
            var headers = new RecordHeaders();
            var line = new StringBuilder("message " + HEX.formatHex(serializer.serialize(words[0], headers, value)));
            headers.forEach(header -> line.append(" " + header.key() + "=" + HEX.formatHex(header.value())));
            System.out.println(line);
        }
        System.exit(0);
    }
}
