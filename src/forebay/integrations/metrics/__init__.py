"""What the Prometheus and OpenTelemetry exporters share."""
