"""Reads a request to /v1/completions."""

from functools import partial

from fulmen.llm import SamplingParams
from fulmen.server.choice_list import ChoiceList
from fulmen.server.choices import TextChoice
from fulmen.server.errors import ApiError, blaming, unexpected
from fulmen.server.fields import Fields, token_ids
from fulmen.server.options import FIELD_NAMES, read_answer_rule, read_delivery, read_sampling
from fulmen.server.order import Order
from fulmen.server.served import Served

_USUAL_MAX_TOKENS = 16  # OpenAI's.


def _read_prompts(fields: Fields, n: int, most_completions: int) -> dict[str, str | list[int]]:
    """Each prompt, under its path."""
    given = fields.raw("prompt")
    if isinstance(given, str):
        return {"prompt": given}
    if not isinstance(given, list) or not given:
        raise unexpected("prompt", given, "a string, a list of token ids, or a list of those")
    if not isinstance(given[0], str | list):
        return {"prompt": token_ids(given, "prompt")}
    if len(given) * n > most_completions:
        message = f"prompt has {len(given)} entries and n is {n}; expected"
        raise ApiError(f"{message} at most {most_completions} completions", "prompt")
    paths = {f"prompt[{i}]": prompt for i, prompt in enumerate(given)}
    return {path: p if isinstance(p, str) else token_ids(p, path) for path, p in paths.items()}


def read_completion(fields: Fields, served: Served) -> Order:
    model = served.read_name(fields)
    options = {"max_tokens": _USUAL_MAX_TOKENS, **read_sampling(fields, served.settings.max_n)}
    options["logprobs"] = fields.get("logprobs", int)
    given = _read_prompts(fields, options["n"], served.settings.max_n)
    echo = fields.flag("echo")
    if echo and options["logprobs"] is not None:
        options.setdefault("prompt_logprobs", options["logprobs"])
    add_special_tokens = fields.flag("add_special_tokens", default=True)
    delivery = read_delivery(fields)
    answer = read_answer_rule(fields)
    fields.only_defaults({"suffix": "", "best_of": options["n"]})
    fields.refuse_others()

    prompts = []
    for path, prompt in given.items():
        with blaming(path):
            if not prompt:  # Some tokenizers would make it a lone BOS, and others nothing.
                raise ApiError(f"{path} is empty; expected at least one token", path)
            if isinstance(prompt, str):
                served.check_text(prompt, path, fields)
                prompt = served.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
            prompts.append(prompt)
    params = SamplingParams(**options)
    is_whole = fields.raw("truncate_prompt_tokens") is None
    texts = [each if is_whole and isinstance(each, str) else None for each in given.values()]

    def new_choice(index: int) -> TextChoice:
        text = texts[index // params.n]
        return TextChoice(index, served.spelling, params, delivery, echo, text)

    return Order(
        model=model,
        prompts=prompts,
        params=params,
        grammar=served.checked_grammar(f"start: {answer[0]}", answer[1]) if answer else None,
        delivery=delivery,
        field_names=FIELD_NAMES,
        new_answer=partial(ChoiceList, False, new_choice),
    )
