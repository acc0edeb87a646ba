import com.amazonaws.services.schemaregistry.serializers.GlueSchemaRegistryKafkaSerializer;
import com.amazonaws.services.schemaregistry.serializers.json.JsonDataWithSchema;
import com.google.protobuf.DescriptorProtos.FileDescriptorProto;
import com.google.protobuf.Descriptors.FileDescriptor;
import com.google.protobuf.DynamicMessage;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.Map;
import java.util.Scanner;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.io.DecoderFactory;
import software.amazon.awssdk.auth.credentials.EnvironmentVariableCredentialsProvider;

/** Reads lines of "format compression schema payload", and prints each as "message" with its value, in hex. */
public class GlueProducer {
    static final HexFormat HEX = HexFormat.of();

    public static void main(String[] arguments) throws Exception {
        for (var lines = new Scanner(System.in); lines.hasNextLine(); ) {
            String[] words = lines.nextLine().split(" ", -1);
            byte[] schema = HEX.parseHex(words[2]), payload = HEX.parseHex(words[3]);
            Object value = switch (words[0]) {
                case "AVRO" -> new GenericDatumReader<>(new Schema.Parser().parse(new String(schema)))
                    .read(null, DecoderFactory.get().binaryDecoder(payload, null));
                case "PROTOBUF" -> DynamicMessage.parseFrom(
                    FileDescriptor.buildFrom(FileDescriptorProto.parseFrom(schema), new FileDescriptor[0])
                        .findMessageTypeByName("Event"),
                    payload);
                default -> JsonDataWithSchema.builder(new String(schema), new String(payload)).build();
            };
            var settings = new HashMap<String, Object>(Map.of(
                "endpoint", arguments[0],
                "region", "eu-west-1",
                "schemaAutoRegistrationEnabled", true,
                "dataFormat", words[0],
                "compression", words[1]));
            var serializer = new GlueSchemaRegistryKafkaSerializer(EnvironmentVariableCredentialsProvider.create(), settings);
            System.out.println("message " + HEX.formatHex(serializer.serialize(words[0], value)));
        }
        System.exit(0);
    }
}
