"""Forms that a miniature with random weights soon comes to the end of."""

PATTERN = r"\d{2}/[a-cé]{1,3}"
SCHEMA = {
    "type": "object",
    "properties": {
        "total": {"type": "integer", "minimum": -9, "maximum": 99},
        "shop": {
            "type": "object",
            "properties": {"name": {"enum": ["=1+1", "Café", "007"]}},
            "required": ["name"],
            "additionalProperties": False,
        },
        "page": {"type": "boolean"},
    },
    "required": ["total", "shop", "page"],
    "additionalProperties": False,
}
