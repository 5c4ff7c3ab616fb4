"""Works out a real run's figures from its journal, and renders real and simulated results as text, HTML or SVG."""
