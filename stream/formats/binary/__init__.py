"""What Avro and Protobuf share: a compiled walk finds the wanted values, and the library reads what it doubts."""
