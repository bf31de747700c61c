"""The peers' side of one workload: python peer.py WORKLOAD_JSON. Prints {"seconds": ...} as its last line.

With "-" for WORKLOAD_JSON it imports every library, and then reads the workload from stdin.
"""

import contextlib
import importlib.util
import json
import os
import sys
import tempfile
import time

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, DynamicCache

if sys.argv[1] == "-":
    for module_name in ["peft", "sentence_transformers", "trl.trainer.grpo_trainer"]:
        # A workload that needs a missing library reports the error when it imports it again.
        with contextlib.suppress(Exception):
            importlib.import_module(module_name)

work = json.load(sys.stdin) if sys.argv[1] == "-" else json.loads(sys.argv[1])
torch.manual_seed(0)
torch.set_num_threads(work["threads"])
transformers.logging.set_verbosity_error()
DEVICE = work.get("device", "cpu")
HAS_WARM_UP = "warmUp" in work
GROUP = 8
SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None, "pad_token_id": 0}


def read_clock():
    """The time in seconds, once the device has run every queued kernel."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(action):
    start = read_clock()
    action()
    return read_clock() - start


def faster_dtype():
    def seconds(dtype):
        x, w = torch.randn(64, 576).to(dtype), torch.randn(1536, 576).to(dtype)
        return min(timed(lambda: x @ w.T) for _ in range(20))

    return min([torch.bfloat16, torch.float32], key=seconds)


DTYPE = getattr(torch, work["dtype"]) if "dtype" in work else faster_dtype()


def tokens(length, salt=0):
    return [100 + (salt * 977 + i * i) % 5000 for i in range(length)]


def load(kind=AutoModelForCausalLM):
    return kind.from_pretrained(work["model"], dtype=DTYPE).to(DEVICE)


def lora():
    from peft import LoraConfig

    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def ngrams(ids):
    return {tuple(ids[i : i + n]) for n in (2, 3, 4) for i in range(len(ids) - n + 1)}


def select(texts, first):
    """The n-gram selector, on one prompt's candidates."""
    sets, kept, seen = [ngrams(text) for text in texts], [], set()
    size = len(sets) // GROUP
    for parent in range(GROUP):
        if first:
            rest = (i for i in range(len(sets)) if i not in kept)
            kept.append(max(rest, key=lambda i: len(sets[i] - seen) / max(len(sets[i]), 1)))
            seen |= sets[kept[-1]]
        else:
            own = range(parent * size, (parent + 1) * size)
            others = set().union(*(sets[i] for i in range(len(sets)) if i not in own))
            kept.append(max(own, key=lambda i: len(sets[i] - others)))
    return kept


def select_candidates(texts, prompt_count, first):
    """The indices that the selector keeps, over the candidates of all prompts."""
    size = len(texts) // prompt_count
    return [start + i for start in range(0, len(texts), size) for i in select(texts[start : start + size], first)]


@contextlib.contextmanager
def disable_cudnn_attention():
    """cuDNN plans again for every key length, so flash attention is faster for decoding."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


@torch.inference_mode()
@disable_cudnn_attention()
def branch(model, prompts, aspect_tokens, finish):
    """Each prefix is computed once: the cache is repeated for its children and narrowed to the kept ones."""
    ids, cache = torch.tensor(prompts, device=DEVICE), DynamicCache(config=model.config)
    model(ids[:, :-1], past_key_values=cache, logits_to_keep=1)

    def generate(count):
        mask = torch.ones_like(ids)
        return model.generate(ids, attention_mask=mask, past_key_values=cache, max_new_tokens=count, **SAMPLING)

    def repeat_rows(count):
        cache.batch_repeat_interleave(count)
        return ids.repeat_interleave(count, 0)

    def select_rows(indices):
        cache.batch_select_indices(torch.tensor(indices, device=DEVICE))
        return ids[indices]

    if not work["aspects"]:
        ids = repeat_rows(GROUP)
    for aspect in range(work["aspects"]):
        ids = repeat_rows(work["branchFactor"] if aspect == 0 else work["perParent"])
        ids = generate(aspect_tokens)
        ids = select_rows(select_candidates(ids[:, -aspect_tokens:].tolist(), len(prompts), aspect == 0))
    # With uneven lengths the peer drops finished rows too, which `generate` would not do by itself.
    done, finish = 0, finish * len(prompts)
    for length in sorted(set(finish)):
        ids = generate(length - done)
        done, going = length, [i for i, own in enumerate(finish) if own > length]
        if going:
            ids, finish = select_rows(going), [finish[i] for i in going]
    return ids.tolist()


def branch_with_vllm(generation, prompts, aspect_tokens, finish):
    """The same rollout on TRL's colocated vLLM, which caches prefixes itself. All lengths in `finish` are equal."""

    def extend(parents, child_count, token_count):
        prefixes = [parent for parent in parents for _ in range(child_count)]
        generation.max_completion_length = token_count
        completions = generation.generate(prompts=prefixes, images=None, num_generations=child_count)[1]
        return [prefix + list(completion) for prefix, completion in zip(prefixes, completions, strict=True)]

    rows = prompts
    for aspect in range(work["aspects"]):
        rows = extend(rows, work["branchFactor"] if aspect == 0 else work["perParent"], aspect_tokens)
        rows = [rows[i] for i in select_candidates([row[-aspect_tokens:] for row in rows], len(prompts), aspect == 0)]
    return extend(rows, 1 if work["aspects"] else GROUP, finish[0])


def get_rollout_arguments(is_warm_up=False):
    """`prompts`, `aspect_tokens` and `finish`. A warm-up has few decode steps, but a KV cache of the same size."""
    salts = range(work["prompts"])
    if not is_warm_up:
        return [tokens(work["promptTokens"], salt) for salt in salts], work["aspectTokens"], work["finish"]
    skipped_count = work["aspects"] * (work["aspectTokens"] - 2) if work["aspects"] else work["finish"][0] - 2
    return [tokens(work["promptTokens"] + skipped_count, 2500 + salt) for salt in salts], 2, [2] * GROUP


def rollout():
    model = load()
    arguments = get_rollout_arguments()
    if HAS_WARM_UP:
        branch(model, *get_rollout_arguments(is_warm_up=True))
    else:
        model.generate(torch.tensor(arguments[0]), max_new_tokens=4, **SAMPLING)
    return timed(lambda: branch(model, *arguments))


def sft():
    from peft import get_peft_model

    model = load()
    if work.get("gradientCheckpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if not work.get("full"):
        model = get_peft_model(model, lora(), autocast_adapter_dtype=False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
    model.train()

    def step(length, prompt, sequence_count):
        batch = torch.tensor([tokens(length + 1, salt) for salt in range(sequence_count)], device=DEVICE)
        for ids in batch.split(work.get("microBatchSize", 1)):
            logits = model(ids[:, :-1], logits_to_keep=length - prompt, use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, prompt + 1 :].flatten())
            del logits
            (loss * len(ids) / sequence_count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    lengths = work["tokens"], work["promptTokens"]
    if HAS_WARM_UP:
        # The first step allocates AdamW's moments; the second reaches the peak, with them and with gradients.
        for micro_batch_count in (1, 2):
            step(*lengths, micro_batch_count * work["microBatchSize"])
    else:
        step(min(work["tokens"], 512), 0, 1)
    return timed(lambda: [step(*lengths, work.get("sequenceCount", 1)) for _ in range(work["steps"])])


def rl():
    import pyarrow
    from datasets import Dataset
    from transformers import PreTrainedTokenizerFast, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    tokenizer = PreTrainedTokenizerFast.from_pretrained(work["model"])
    prompt_length, length = work["promptTokens"], work["aspects"] * work["aspectTokens"] + work["finish"][0]
    step_count, micro_batch_size = 1 + HAS_WARM_UP, work.get("microBatchSize", 1)
    uses_vllm = DEVICE == "cuda" and importlib.util.find_spec("vllm") is not None

    def generate_rollouts(_prompts, trainer):
        is_warm_up = trainer.state.global_step < step_count - 1
        if uses_vllm:
            rows = branch_with_vllm(trainer.vllm_generation, *get_rollout_arguments(is_warm_up))
        else:
            trainer.model.merge_adapter()
            rows = branch(trainer.model, *get_rollout_arguments(is_warm_up))
            trainer.model.unmerge_adapter()
        if is_warm_up:
            # The warm-up trains on the timed step's shapes, which cuDNN plans for and Triton compiles for.
            rows = [row + tokens(prompt_length + length - len(row)) for row in rows]
        if {len(row) for row in rows} != {prompt_length + length}:
            raise RuntimeError(f"A rollout does not have the expected {prompt_length + length} tokens")
        return {
            "prompt_ids": [row[:prompt_length] for row in rows],
            "completion_ids": [row[prompt_length:] for row in rows],
            "logprobs": None,
        }

    def reward_group(completions):
        sets = [ngrams(text.split()) for text in completions]
        return [
            len(own - set().union(*(s for s in sets if s is not own))) / max(len(own), 1) + i
            for i, own in enumerate(sets)
        ]

    def reward(completions, **_):
        starts = range(0, len(completions), GROUP)
        return [value for start in starts for value in reward_group(completions[start : start + GROUP])]

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = read_clock()

        def on_step_end(self, *_, **__):
            self.seconds = read_clock() - self.start

    generation_options = {"generation_kwargs": {"min_new_tokens": length}}
    if uses_vllm:
        generation_options = {
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_max_model_length": prompt_length + length + 1,
            "vllm_importance_sampling_correction": False,
            "generation_kwargs": {"ignore_eos": True, "stop_token_ids": []},
        }
    config = GRPOConfig(
        output_dir=tempfile.mkdtemp(),
        max_steps=step_count,
        num_generations=GROUP,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=work["prompts"] * GROUP // micro_batch_size,
        max_completion_length=length,
        beta=0.04,
        use_cpu=DEVICE == "cpu",
        bf16=DTYPE == torch.bfloat16,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **generation_options,
    )
    clock = Clock()
    prompts = pyarrow.table({"prompt": [" rain" * prompt_length] * work["prompts"] * step_count})
    # Without a fingerprint, datasets pickles the table to compute one, which fails with pyarrow 24.
    data = Dataset(prompts, fingerprint="bench")
    # The GPU suite's plain GRPO uses it too: with the adapter merged, it is faster than TRL's own call of `generate`.
    options = {"rollout_func": generate_rollouts} if work["aspects"] or HAS_WARM_UP else {}
    trainer = GRPOTrainer(
        load(), reward, config, data, processing_class=tokenizer, peft_config=lora(), callbacks=[clock], **options
    )
    if "dtype" in work:
        # TRL makes the adapter f32.
        for parameter in trainer.model.parameters():
            parameter.data = parameter.data.to(DTYPE)
    trainer.train()
    return {"seconds": clock.seconds, "peer": "TRL + vLLM" if uses_vllm else "TRL + transformers generate"}


@torch.inference_mode()
def score_batch():
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(work["model"])
    model = load(AutoModelForSequenceClassification)
    model.config.pad_token_id = tokenizer.pad_token_id

    def score_items(items):
        conversations = [
            [
                {"role": "user", "content": item["prompt"]["instruction"]},
                {"role": "assistant", "content": item["answer"]},
            ]
            for item in items
        ]
        rows = sorted(tokenizer.apply_chat_template(conversations, return_dict=False), key=len, reverse=True)
        scores = []
        for start in range(0, len(rows), work["batchSize"]):
            batch = rows[start : start + work["batchSize"]]
            padded = [row + [tokenizer.pad_token_id] * (len(batch[0]) - len(row)) for row in batch]
            # Causal attention needs no mask for padding on the right, so the fastest kernels apply.
            scores.append(model(torch.tensor(padded).to(DEVICE, non_blocking=True), use_cache=False).logits)
        return torch.cat(scores).tolist()

    score_items(work["warmUp"]["items"])
    return timed(lambda: score_items(work["items"]))


@torch.no_grad()
def score():
    model = load(AutoModelForSequenceClassification)
    # One at a time is its fastest on a CPU: a batch would be padded.
    batch = [torch.tensor([tokens(length, length)]) for length in work["lengths"]]
    model(batch[0])
    return timed(lambda: [model(ids) for ids in batch])


def first_token():
    """From the process's start, imports included, as on our side."""
    transformers.AutoTokenizer.from_pretrained(work["model"])
    ids = torch.tensor([tokens(work["promptTokens"])])
    model = load()
    seconds = timed(lambda: model.generate(ids, max_new_tokens=1, **SAMPLING))
    return time.time() - float(os.environ["BENCH_STARTED"]) if work.get("cold") else seconds


def embed():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(work["model"], device=DEVICE, model_kwargs={"dtype": DTYPE})
    batch_size = work.get("batchSize", 32)
    model.encode(work["warmUp"]["texts"] if HAS_WARM_UP else work["texts"][:4], batch_size=batch_size)
    return timed(lambda: model.encode(work["texts"], batch_size=batch_size))


def measure_bandwidth():
    """The bytes read and written per second by a copy within the device, far larger than its caches."""
    source = torch.rand(2**29 if DEVICE == "cuda" else 2**24, device=DEVICE)
    target, copy_count = source.clone(), 10
    seconds = min(timed(lambda: [target.copy_(source) for _ in range(copy_count)]) for _ in range(3))
    return {"bytesPerSecond": 2 * source.nbytes * copy_count / seconds}


kinds = {
    "rollout": rollout,
    "sft": sft,
    "rl": rl,
    "score": score,
    "score-batch": score_batch,
    "first-token": first_token,
    "embed": embed,
    "bandwidth": measure_bandwidth,
}
result = kinds[work["kind"]]()
print(json.dumps(result if isinstance(result, dict) else {"seconds": result}))
