"""For a draft model whose embedding is padded to another size than the target's."""

from dataclasses import replace

from model_executor.step import SamplingSpec


def fit_to_vocabulary(
    token_ids: list[int], sampling: SamplingSpec, size: int
) -> tuple[list[int], SamplingSpec]:
    """The draft model reads token 0 for one that it has no row for, which can only spoil its guesses."""

    def readable(ids: list[int]) -> list[int]:
        return [each if each < size else 0 for each in ids]

    def known(ids: list[int] | None) -> list[int]:
        return [each for each in ids or () if each < size]

    penalties, mask, mask_bytes = sampling.penalties, sampling.token_mask, -(-size // 8)
    return readable(token_ids), replace(
        sampling,
        logit_bias={each: bias for each, bias in (sampling.logit_bias or {}).items() if each < size},
        allowed_token_ids=known(sampling.allowed_token_ids),
        banned_token_ids=known(sampling.banned_token_ids),
        penalties=penalties and replace(penalties, token_ids=readable(penalties.token_ids)),
        token_mask=mask and mask[:mask_bytes].ljust(mask_bytes, b"\0"),
    )
