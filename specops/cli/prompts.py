"""Finds the prompt in each record, in the shapes that public data sets and batch files have."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specops._messages import note
from specops.cli.records import Row, column_name, name_of, open_records

Message = dict[str, Any]

CHAT_FIELDS = ("turns", "messages", "conversations", "conversation")
# Of each kind, the first that a record has is used.
PROMPT_FIELDS = ("prompt", *CHAT_FIELDS, "instruction", "question", "problem", "query", "input", "text")
ID_FIELDS = ("custom_id", "task_id", "question_id", "id", "prompt_id", "uid", "idx")
SYSTEM_FIELDS = ("system", "system_prompt", "instructions")
FRACTIONS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
TEXT_OPTIONS = ("stop", "stop_sequences", "stop_strings")
OPTIONS = (
    *FRACTIONS, *TEXT_OPTIONS, "max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens",
    "min_tokens", "min_new_tokens", "top_k", "seed", "stop_token_ids", "ignore_eos", "n", "logprobs", "top_logprobs",
    "logit_bias", "response_format", "json_schema", "tools", "tool_choice",
)  # fmt: skip
# They would change an answer, so they are passed on too, to be refused by name.
OTHER_OPTIONS = (
    "best_of", "echo", "num_beams", "use_beam_search", "typical_p", "no_repeat_ngram_size", "bad_words",
    "bad_words_ids", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs",
    "sampling_params", "generation_config", "do_sample", "num_return_sequences",
)  # fmt: skip
# Parameters of a batch request that do not bear on its text.
IRRELEVANT = (
    "model", "user", "metadata", "store", "stream", "stream_options", "service_tier", "safety_identifier",
    "prompt_cache_key", "parallel_tool_calls",
)  # fmt: skip
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
IMAGE = {"type": "image"}


@dataclass(frozen=True)
class Prompt:
    """A message's `content` is a string, or, if images lie within it, a list of text and image parts."""

    place: str  # for messages: "file, line 7"
    messages: list[Message]
    images: tuple[Path, ...] = ()  # those without a part of their own come first
    id: Any = None
    category: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # under the record's own names, and unchecked
    fault: str | None = None  # why its record is refused. Then it has no messages
    url: Any = None  # a batch request's endpoint

    @classmethod
    def of(cls, text: str) -> "Prompt":
        """One that was typed on the command line."""
        if not text.strip():
            raise ValueError("the prompt is empty")
        return cls("the prompt", [{"role": "user", "content": text}])

    @property
    def is_completion(self) -> bool:
        """Whether its text is to be continued as it is, with no chat template."""
        return self.url == "/v1/completions"

    @property
    def text(self) -> str:
        """Of its last turn."""
        return text_of(self.messages[-1])


def parts_of(message: Message) -> list[dict[str, str]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(message: Message) -> str:
    return "".join(part.get("text", "") for part in parts_of(message))


def read_prompts(path: Path, keep_faults: bool = False) -> Iterator[Prompt]:
    """Lazily, from a file or from `-`. Images are found from the file's own folder.

    With `keep_faults`, a refused record comes with its `fault`, unless it is the first: then the whole file is suspect.
    """
    count, unasked, first_unasked = 0, 0, ""
    with open_records(path, PROMPT_FIELDS) as reader:
        for place, record in reader.records():
            try:
                prompt = _prompt_in(record, place, path.parent)
            except ValueError as error:
                if not keep_faults or not count:
                    raise ValueError(f"{place}: {error}") from None
                fields = {column_name(name): record[name] for name in record} if isinstance(record, dict) else {}
                prompt = Prompt(place, [], id=_first(fields, ID_FIELDS), fault=str(error))
            if prompt:
                count += 1
                yield prompt
            else:
                unasked, first_unasked = unasked + 1, first_unasked or place
    if not count:
        raise ValueError(f"{name_of(path)} holds no prompts")
    if unasked:
        note(f"specops: skipped {unasked:,} conversations in which the user says nothing, from {first_unasked}")


def _prompt_in(record: Any, place: str, folder: Path) -> Prompt | None:
    given = _fields_of(record)
    fields = {name: value for name, value in given.items() if value is not None}
    # Beside a field that is meant for the prompt, these two are something else, even where that one is blank.
    names = [name for name in PROMPT_FIELDS if name in given]
    names = [name for name in names if name not in ("input", "text")] or names
    if not names:
        raise ValueError(f"it has no prompt, under any of {', '.join(PROMPT_FIELDS)}")
    name = next((name for name in names if name in fields), None)
    if name is None:
        raise ValueError(f'its "{names[0]}" is empty')
    images = _image_names(fields.get("images") or fields.get("image") or [])
    turns = _turns(name, fields)
    if name == "conversations":
        turns = _with_marked_images(turns, len(images))
    if system := _first(fields, SYSTEM_FIELDS):
        turns = [{"role": "system", "content": system}, *turns]
    unplaced = sum(map(_unnamed_images, turns)) < len(images)
    named: list[str] = []
    messages = [_message(turn, named, [] if unplaced else images) for turn in turns]
    while messages and not _asks(messages[-1]):  # a closing answer
        messages.pop()
    if not messages and name == "conversations":  # ShareGPT is shipped with some
        return None
    if not messages:
        raise ValueError(f'its "{name}" is empty, or has nothing from the user')
    placed = sum(parts_of(message).count(IMAGE) for message in messages)
    paths = tuple(folder / name for name in [*images, *named[:placed]])
    category = fields.get("category")
    options = _options(fields, _parameters_of(record, name))
    own_id = _first(fields, ID_FIELDS)
    return Prompt(place, messages, paths, own_id, category and str(category), options, url=fields.get("url"))


def _fields_of(record: Any) -> dict[str, Any]:
    """With those of a batch request's body."""
    if isinstance(record, Row):
        return {name: _cell_value(name, cell) for name, cell in record.items()}
    if not isinstance(record, dict):
        return {"prompt": record}
    if "embeddings" in str(record.get("url")) and "body" in record:
        raise ValueError("it asks for an embedding, and not for text")
    body = record.get("body", record.get("params"))
    everything = record | body if isinstance(body, dict) else record
    return {column_name(name): value for name, value in everything.items()}


def _cell_value(name: str, cell: str) -> Any:
    """A table holds its lists as JSON."""
    is_list = name in CHAT_FIELDS or (name in (*TEXT_OPTIONS, "image", "images") and cell.startswith('["'))
    return _from_json(cell) if is_list else cell or None


def _parameters_of(record: Any, prompt_field: str) -> list[str]:
    """A record may have fields of any kind, but all that a batch request's body has beside its prompt are options."""
    body = record.get("body", record.get("params")) if isinstance(record, dict) else None
    names = [*map(column_name, body)] if isinstance(body, dict) else []
    read = (*PROMPT_FIELDS, *SYSTEM_FIELDS, *ID_FIELDS, *IRRELEVANT, "context", "category", "image", "images")
    return [name for name in names if name not in read] if prompt_field in names else []


def _options(fields: Mapping[str, Any], parameters: list[str]) -> dict[str, Any]:
    names = (*OPTIONS, *OTHER_OPTIONS, *parameters)
    options = {name: _option_value(name, fields[name]) for name in names if name in fields}
    if isinstance(fields.get("text"), dict) and isinstance(form := fields["text"].get("format"), dict):
        options["response_format"] = {"type": form.get("type"), "json_schema": form}  # the Responses API's spelling
    return options


def _option_value(name: str, value: Any) -> Any:
    """Numbers may come as text. What is not surely one, such as 1.000 tokens, stays text, for its user to refuse."""
    if isinstance(value, str) and name not in TEXT_OPTIONS:
        if name in FRACTIONS:
            return _from_json(value.replace(",", "."), otherwise=value)
        if not re.fullmatch(r"\d+\.\d{3}", value):
            value = _from_json(value.lower() if value.lower() in ("true", "false") else value)
    return int(value) if isinstance(value, float) and value.is_integer() and name not in FRACTIONS else value


def _from_json(text: str, otherwise: str | None = None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return otherwise or text or None


def _first(fields: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _turns(name: str, fields: Mapping[str, Any]) -> list[Message]:
    value = fields[name]
    if name == "turns" and isinstance(value, list) and value:  # the later ones follow answers that are not there
        value = value[0] if isinstance(value[0], str) else [{"role": "user"} | _turn(value[0])]
    elif name in CHAT_FIELDS and not isinstance(value, list):
        raise ValueError(f'its "{name}" must be a JSON list')
    if isinstance(value, list):
        return [*map(_turn, value)]
    if not isinstance(value, str):
        raise ValueError(f'its "{name}" must be a string, or a list of messages')
    given = [fields.get(other, "") for other in ("input", "context") if name in ("instruction", "question")]
    if not all(isinstance(text, str) for text in given):
        raise ValueError(f'the "input" or "context" of its "{name}" must be a string')
    return [{"role": "user", "content": "\n\n".join([value, *filter(str.strip, given)])}]


def _turn(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise ValueError('a message must be an object, such as {"role": "user", "content": "..."}')
    return turn | {ours: turn[theirs] for theirs, ours in (("from", "role"), ("value", "content")) if theirs in turn}


def _with_marked_images(turns: list[Message], count: int) -> list[Message]:
    """LLaVA's data sets have <image> where each of a record's images belongs."""
    texts = [turn.get("content") for turn in turns]
    if not count or not all(isinstance(text, str) for text in texts) or str(texts).count("<image>") != count:
        return turns
    pieces = (re.split(r"\n?(<image>)\n?", turn["content"]) for turn in turns)
    contents = ([IMAGE if piece == "<image>" else piece for piece in each if piece] for each in pieces)
    return [turn | {"content": content} for turn, content in zip(turns, contents, strict=True)]


def _unnamed_images(turn: Message) -> int:
    return turn["content"].count(IMAGE) if isinstance(turn.get("content"), list) else 0


def _message(turn: Message, named: list[str], listed: list[str]) -> Message:
    """Adds its images to `named`. A part that names no file takes the next of those `listed`."""
    role = ROLES.get(str(turn.get("role")).strip().lower())
    if role is None:
        raise ValueError(f"a message's role must be system, user, assistant or tool, got {turn.get('role')!r:.40}")
    if turn.get("content") is None and role != "assistant":
        raise ValueError('a message has no "content"')
    content = turn.get("content") or ""
    given: list[Any] = content if isinstance(content, list) else [content]
    parts: list[dict[str, str]] = []
    for part in given:
        kind = part.get("type") if isinstance(part, dict) else None
        text = part.get("text") if kind in ("text", "input_text", "output_text") else part
        if isinstance(text, str):
            before = [parts.pop()["text"]] if parts and parts[-1] != IMAGE else []
            parts.append({"type": "text", "text": "\n".join([*before, text])})
        elif kind in ("image", "image_url", "input_image"):
            source = _first(part, ("image", "path", "url", "image_url")) or (listed.pop(0) if listed else None)
            named += _image_names([source.get("url") if isinstance(source, dict) else source])
            parts.append(IMAGE)
        else:
            raise ValueError(f"a message's content must be text or images, got {part!r:.60}")
    kept = {name: turn[name] for name in ("name", "tool_calls", "tool_call_id") if turn.get(name)}
    return {"role": role, "content": parts if IMAGE in parts else parts[0]["text"], **kept}


def _asks(message: Message) -> bool:
    is_filled = IMAGE in parts_of(message) or bool(text_of(message).strip())
    return message["role"] == "tool" or (message["role"] == "user" and is_filled)


def _image_names(named: Any) -> list[str]:
    names = [named] if isinstance(named, str) else named
    if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError('"image" or "images" must be the name of a file, or a list of them')
    return list(names)
