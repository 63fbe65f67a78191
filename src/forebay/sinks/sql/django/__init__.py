"""The sink for a Django model. Users import it from `forebay.integrations.django`."""
