// Loads our exports in transformers, PEFT and llama.cpp, and loads adapters that PEFT saved.
import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { exportModel } from "../../src/export/export.ts";
import { resolveModel } from "../../src/model/hub/resolve.ts";
import { loadTokenizer } from "../../src/model/tokenizer/tokenizer.ts";
import { range } from "../../src/util/numbers.ts";
import {
  computeMaxDifference,
  createOutputPath,
  LLAMA3_ROPE,
  PROMPT,
  runModel,
  writeTinyBase,
  writeTinyCheckpoint,
} from "../export/helpers.ts";
import { exportSmolGguf, SMOL, startLlamaServer } from "./llama-server.ts";

const UNTIED = { tie_word_embeddings: false };
const MODELS = {
  llama: {
    style: "llama3",
    config: {
      rope_theta: 500_000,
      rope_scaling: LLAMA3_ROPE,
      attention_bias: true,
      num_attention_heads: 4,
      num_key_value_heads: 2,
    },
  },
  qwen2: { paddingRowCount: 40, config: { model_type: "qwen2", ...UNTIED } },
  qwen3: { paddingRowCount: 40, style: "qwen3", config: { model_type: "qwen3", head_dim: 64 } },
  full: { paddingRowCount: 3, config: UNTIED },
};
const LOADED = Object.keys(MODELS).flatMap((name) =>
  (name === "full" ? ["merged"] : ["merged", "peft"]).map((format) => ({ name, format })),
);
const FOREIGN = [
  { name: "rsLoRA on two targets", lora: { use_rslora: true, target_modules: ["q_proj", "down_proj"] } },
  {
    name: "ranks by layer",
    lora: {
      target_modules: ["q_proj", "v_proj"],
      layers_to_transform: [1],
      rank_pattern: { v_proj: 2 },
      alpha_pattern: { q_proj: 3 },
    },
  },
  { name: "tied trainable tokens", lora: { target_modules: "all-linear", trainable_token_indices: [101, 99] } },
  {
    name: "added tokens",
    config: UNTIED,
    added: ["<a>", "<b>"],
    lora: { target_modules: ["o_proj"], trainable_token_indices: { embed_tokens: [99], lm_head: [100, 98] } },
  },
  { name: "tied added tokens", added: ["<a>"], lora: { target_modules: ["o_proj"] } },
];

const ours = {};
const adapters = [];
let oracle: Record<"loaded" | "made", Record<string, number[]>[]>;
beforeAll(async () => {
  const python = process.env.DPWRITER_TEST_PYTHON;
  if (!python) throw new Error("Set DPWRITER_TEST_PYTHON to a Python with torch, transformers and peft");
  for (const [name, options] of Object.entries(MODELS)) {
    const tuning = name === "full" ? { mode: "full" } : {};
    const model = await writeTinyCheckpoint(await writeTinyBase(options), { tuning, steps: 50 });
    ours[name] = { model, ...(await runModel(model)) };
  }
  const load = [];
  for (const { name, format } of LOADED) {
    const { output: directory } = await exportModel({
      model: ours[name].model,
      format,
      output: await createOutputPath(),
    });
    load.push({ dir: directory, format, prompt: PROMPT.instruction, tokens: ours[name].tokens });
  }
  for (const { config, ...rest } of FOREIGN) {
    adapters.push({
      ...rest,
      base: await writeTinyBase({ config }),
      dir: await createOutputPath(),
      tokens: range(20, 97),
    });
  }
  const input = JSON.stringify({ load, make: adapters });
  const options = { input, encoding: "utf8", stdio: "pipe", env: { ...process.env, HF_HUB_OFFLINE: "1" } } as const;
  oracle = JSON.parse(execFileSync(python, [join(import.meta.dirname, "export_oracle.py")], options));
});

test.each(LOADED)("transformers loads $name as $format", (item) => {
  const [actual, expected] = [oracle.loaded[LOADED.indexOf(item)], ours[item.name]];
  expect(actual.prefix).toEqual(expected.prefix);
  expect(computeMaxDifference(actual.logprobs, expected.logprobs)).toBeLessThan(1e-4);
  expect(actual.greedy).toEqual(expected.greedy);
  expect(actual.shown).toMatch(/<think>\n<goal>.*<\/pres>\nso\n<\/think>\nrain falls$/s);
});

test.each(FOREIGN)("PEFT's adapter with $name loads, in bf16", async (item) => {
  const { tokens, logprobs } = oracle.made[FOREIGN.indexOf(item)];
  const { dir: model } = adapters[FOREIGN.indexOf(item)];
  expect(computeMaxDifference((await runModel(model, tokens)).logprobs, logprobs)).toBeLessThan(1e-4);
  const { output } = await exportModel({ model, format: "merged", output: await createOutputPath() });
  expect(computeMaxDifference((await runModel(output, tokens)).logprobs, logprobs)).toBeLessThan(1e-4);
});

async function serveGguf(gguf) {
  const { origin, close } = await startLlamaServer(gguf, ["-c", "512", "--reasoning-format", "none"]);
  onTestFinished(close);
  return async (path, body) => (await fetch(origin + path, { method: "POST", body: JSON.stringify(body) })).json();
}

test.each([...Object.keys(MODELS).map((name) => [name, "f16", 0.02]), ["llama", "q8_0", 0.2], ["qwen3", "q4_0", 0.5]])(
  "llama.cpp runs %s as %s",
  async (name, type, tolerance) => {
    const { model, prefix, greedy, renderer } = ours[name];
    const { output } = await exportModel({ model, format: "gguf", type, output: await createOutputPath() });
    const post = await serveGguf(join(output, "model.gguf"));
    const messages = [{ role: "user", content: PROMPT.instruction }];
    const chat = await post("/v1/chat/completions", { messages, temperature: 0, max_tokens: 24, logprobs: true });
    const drawn = chat.choices[0].logprobs.content;
    expect(chat.usage.prompt_tokens).toBe(prefix.length);
    const { logprobs } = await runModel(model, [...prefix, ...drawn.map(({ id }) => id)]);
    const actual = drawn.map(({ logprob }) => logprob);
    expect(computeMaxDifference(actual, logprobs.slice(prefix.length - 1))).toBeLessThan(tolerance);
    if (type !== "f16") return;
    const text = renderer.tokenizer.decode(greedy.filter((id) => !renderer.chat.stops.includes(id)));
    expect(text).toContain("<goal>");
    expect(chat.choices[0].message.content).toBe(text);
  },
);

test("llama.cpp tokenizes as we do, and writes, with SmolLM2", async () => {
  const post = await serveGguf(await exportSmolGguf());
  const tokenizer = await loadTokenizer((await resolveModel(SMOL)).directory);
  const content = "It's 2048 miles,  naïve 雨 🌧\n\n  end.";
  expect((await post("/tokenize", { content })).tokens).toEqual(tokenizer.encode(content));
  const messages = [{ role: "user", content: "What is the capital of France?" }];
  const { choices } = await post("/v1/chat/completions", { messages, temperature: 0, max_tokens: 10 });
  expect(choices[0].message.content).toContain("Paris");
});
