"""A JSON schema as a grammar. XGrammar passes over what it cannot enforce, so that is refused here, by name."""

import json
import weakref
from typing import Any

GRAMMAR_BYTES = 64 << 20  # of compiled schemas that are remembered
NOTES = {
    "$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default", "examples", "example",
    "deprecated", "readOnly", "writeOnly", "discriminator", "contentMediaType", "contentEncoding",
}  # fmt: skip
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "format"}
BY_TYPE = {
    "object": {
        "properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties",
        "maxProperties", "unevaluatedProperties",
    },
    "array": {"items", "prefixItems", "minItems", "maxItems", "unevaluatedItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "integer": BOUNDS, "number": BOUNDS, "boolean": set(), "null": set(),
}  # fmt: skip
ALONE = ("$ref", "const", "enum", "anyOf", "oneOf", "allOf")  # beside one of these, no other keyword counts
NAMED_SCHEMAS = ("$defs", "definitions", "properties", "patternProperties")
SCHEMAS = (
    "anyOf",
    "oneOf",
    "allOf",
    "prefixItems",
    "items",
    "additionalProperties",
    "unevaluatedProperties",
    "unevaluatedItems",
)

_compilers: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()


def compile_schema(tokenizer: Any, vocabulary: int, schema: dict[str, Any]) -> Any:
    """An XGrammar `CompiledGrammar` for one line of JSON: where any spacing is allowed, small models never stop."""
    try:
        import xgrammar
    except ImportError:
        raise ValueError("a JSON schema needs XGrammar: run `pip install xgrammar`") from None
    compilers = _compilers.setdefault(tokenizer, {})
    if vocabulary not in compilers:
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocabulary)
        compilers[vocabulary] = xgrammar.GrammarCompiler(info, cache_limit_bytes=GRAMMAR_BYTES)
    try:
        return compilers[vocabulary].compile_json_schema(json.dumps(_enforceable(schema)), any_whitespace=False)
    except (RuntimeError, TypeError, AttributeError) as error:
        raise ValueError(f"json_schema cannot be compiled: {str(error).rpartition(': ')[2].strip():.200}") from None


def _enforceable(schema: Any) -> Any:
    """The same schema, or each of a list, with every required property listed."""
    if isinstance(schema, list):
        return [*map(_enforceable, schema)]
    if not isinstance(schema, dict):
        return schema
    given = {
        name for name, value in schema.items() if not name.startswith("x-") and (name, value) != ("uniqueItems", False)
    }
    if refused := sorted(given - NOTES - _enforced(schema)):
        raise ValueError(
            f"json_schema has {refused[0]!r:.40} where it cannot be enforced, in {json.dumps(schema):.120}. "
            'A schema looks like {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}'
        )
    own = schema | {name: _enforceable(schema[name]) for name in SCHEMAS if name in schema}
    own |= {
        name: {key: _enforceable(each) for key, each in schema[name].items()}
        for name in NAMED_SCHEMAS
        if name in schema
    }
    if unlisted := [name for name in own.get("required", ()) if name not in own.get("properties", {})]:
        own["properties"] = own.get("properties", {}) | dict.fromkeys(unlisted, own.get("additionalProperties") or {})
    return own


def _are_disjoint(schema: dict[str, Any]) -> bool:
    """Whether no value can fit two branches of a `oneOf`, which XGrammar takes for an `anyOf`."""
    branches = schema["oneOf"]
    if "discriminator" in schema or len(branches) == 1 or all("const" in each for each in branches):
        return True
    types = ["number" if each.get("type") == "integer" else each.get("type") for each in branches]
    return all(isinstance(each, str) for each in types) and len({*types}) == len(types)


def _enforced(schema: dict[str, Any]) -> set[str]:
    if alone := next((name for name in ALONE if name in schema), None):
        is_loose = len(schema[alone]) > 1 if alone == "allOf" else alone == "oneOf" and not _are_disjoint(schema)
        return set() if is_loose else {alone, "type"}
    implied = "object" if "properties" in schema else "array" if schema.keys() & {"items", "prefixItems"} else []
    types = kinds if isinstance(kinds := schema.get("type", implied), list) else [kinds]
    if not {*types} <= BY_TYPE.keys():
        return set()
    keywords = {"type"}.union(*map(BY_TYPE.__getitem__, types))
    return keywords - {"minLength", "maxLength"} if "pattern" in schema or "format" in schema else keywords
