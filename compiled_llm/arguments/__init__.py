"""The funnel behind EngineArgs: keywords, flags and a YAML file in, one resolved EngineConfig out."""
