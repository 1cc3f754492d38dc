"""From arguments to a running engine."""

import contextlib
import logging
from typing import TYPE_CHECKING

from compilation.collector import collector_paused
from compilation.errors import ToolchainError
from compilation.report import CompileReport, announce
from compiled_llm.api.start_clock import start_clock
from compiled_llm.api.tokenizer_ahead import build_launcher, tokenizer_extracted_meanwhile
from compiled_llm.config.engine import EngineConfig
from compiled_llm.config.engine_args import EngineArgs
from compiled_llm.config.logs import configure_logging
from compiled_llm.engine.engine import Engine
from compiled_llm.engine.generation_config import GenerationConfig, load_generation_config
from compiled_llm.executor import start_runner
from compiled_llm.tokenizer import Tokenizer, load_tokenizer
from model_executor.checkpoint import Checkpoint
from model_executor.models.pooling.spec import PoolingSpec
from model_executor.models.selection import find_spec
from model_executor.models.vision.detection import find_vision, obstacle_to_images

if TYPE_CHECKING:
    from compiled_llm.images.reader import ImageReader

logger = logging.getLogger(__name__)


def start_engine(args: EngineArgs) -> Engine:
    configure_logging()
    clock = start_clock()
    with collector_paused():
        engine = _start_engine(args, clock.report)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(engine.close)
        clock.add_runner(engine.runner)
        on_failure.pop_all()
    clock.log()
    return engine


def _start_engine(args: EngineArgs, report: CompileReport) -> Engine:
    with report.timing("config"), tokenizer_extracted_meanwhile(args) as is_extracting:
        config = args.create_engine_config()
        if is_extracting:
            build_launcher(config)
    # These come first so that a fault in them shows before the weights are loaded and compiled.
    with report.timing("tokenizer"):
        tokenizer = load_tokenizer(config)
        generation = load_generation_config(config.model_config, config.load_config)
    announce("model")
    try:
        return _start(args, config, tokenizer, generation)
    except ToolchainError as error:
        eager_args = args.eager_fallback()
        if eager_args is None:
            raise
        logger.warning("Running eagerly, which is several times slower: %s", error)
    return _start(eager_args, eager_args.create_engine_config(), tokenizer, generation)


def _start(
    args: EngineArgs, config: EngineConfig, tokenizer: Tokenizer | None, generation: GenerationConfig
) -> Engine:
    images = _images_of(config, tokenizer)
    if config.speculative_config is None:
        return Engine(config, start_runner(config), tokenizer, generation, None, _pooling_of(config), images)
    from compiled_llm.speculation.startup import adapt_config, start_speculation  # Imports NumPy.

    config = adapt_config(args, config)
    runner, make_scheduler = start_speculation(args, config, start_runner)
    return Engine(config, runner, tokenizer, generation, make_scheduler, images=images)


def _images_of(config: EngineConfig, tokenizer: Tokenizer | None) -> "ImageReader | str":
    """Or why the engine takes none."""
    model, load = config.model_config, config.load_config
    if model.runner == "pooling":
        return "it pools texts"
    checkpoint = Checkpoint(model.model, model.revision, load.download_dir, model.hf_token)
    if (vision := find_vision(checkpoint, model, load.load_format == "dummy")) is None:
        obstacle = obstacle_to_images(checkpoint, model, load.load_format == "dummy")
        return obstacle or "limit_mm_per_prompt or language_model_only has switched them off"
    if tokenizer is None:
        return "their processor needs the tokenizer, which skip_tokenizer_init=True left out"
    from compiled_llm.images.reader import ImageReader

    return ImageReader(config, checkpoint, tokenizer, vision)


def _pooling_of(config: EngineConfig) -> PoolingSpec | None:
    model, load = config.model_config, config.load_config
    if model.runner != "pooling":
        return None
    checkpoint = Checkpoint(model.model, model.revision, load.download_dir, model.hf_token)
    ranks = config.parallel_config.tensor_parallel_size
    return find_spec(checkpoint, model, load, config.compilation_config, ranks).pooling
