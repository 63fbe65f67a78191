"""Reading from Kafka, NATS and Redis. `forebay.sources` exports the public names."""
