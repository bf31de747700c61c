// A GGUF holds the vocabulary and the merges, but only the name of the pre-tokenizer.
import { join } from "node:path";
import { createUnsupportedError } from "../model/config/model-config.ts";
import { range } from "../util/numbers.ts";
import type { GgufMetadata } from "./gguf-file.ts";
import type { ExportSource } from "./source.ts";
import { buildExportTokenizer } from "./tokenizer.ts";

/** llama.cpp and Ollama print nothing for a control token, so the tags are user-defined. */
const TOKEN_TYPES = { normal: 1, control: 3, userDefined: 4, unused: 5 };

const createWordPattern = (digits: string): string =>
  String.raw`(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|${digits}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`;

/** llama.cpp's names, and their steps as `describeSteps` returns them. */
const PRE_TOKENIZERS = {
  "gpt-2": ["words", "bytes"],
  smollm: ["digits", "words", "bytes"],
  qwen2: [createWordPattern(String.raw`\p{N}`), "bytes"],
  "llama-bpe": [createWordPattern(String.raw`\p{N}{1,3}`), "bytes"],
};

interface PreTokenizerStep {
  type?: string;
  pretokenizers?: PreTokenizerStep[];
  pattern?: { Regex?: string };
  individual_digits?: boolean;
  use_regex?: boolean;
  add_prefix_space?: boolean;
}

interface BpeModel {
  vocab: Record<string, number>;
  merges?: (string | string[])[];
}

function describeSteps(step?: PreTokenizerStep | null): unknown[] {
  if (step?.type === "Sequence") return step.pretokenizers?.flatMap(describeSteps) ?? [];
  if (step?.type === "Digits" && step.individual_digits) return ["digits"];
  if (step?.type !== "ByteLevel" || step.add_prefix_space) return [step?.pattern?.Regex ?? step?.type];
  return step.use_regex === false ? ["bytes"] : ["words", "bytes"];
}

export async function buildTokenizerMetadata(source: ExportSource): Promise<GgufMetadata> {
  const { tokenizer, chat } = source.renderer;
  const { definition, namedTokens, leadingToken, chatTemplate } = await buildExportTokenizer(source);
  const file = join(source.located.directory, "tokenizer.json");
  const { vocab, merges } = definition.model as BpeModel;
  const steps = `${describeSteps(definition.pre_tokenizer as PreTokenizerStep)}`;
  const preTokenizerName = Object.entries(PRE_TOKENIZERS).find(([, knownSteps]) => `${knownSteps}` === steps)?.[0];
  if (!preTokenizerName || !merges) {
    throw createUnsupportedError(
      file,
      "a GGUF of this pre_tokenizer",
      "byte-level BPE as in Llama 3, Qwen, SmolLM or GPT-2",
    );
  }
  const normalizer = (definition.normalizer as PreTokenizerStep | null)?.type ?? "NFC";
  if (normalizer !== "NFC")
    throw createUnsupportedError(file, `a GGUF with the normalizer ${normalizer}`, "NFC or none");

  const tokens = range(source.config.vocabSize).map((id) => `[PAD${id}]`);
  const tokenTypes = new Int32Array(tokens.length).fill(TOKEN_TYPES.unused);
  for (const [token, id] of Object.entries(vocab)) {
    tokens[id] = token;
    tokenTypes[id] = TOKEN_TYPES.normal;
  }
  for (const { id, content, special } of definition.added_tokens) {
    tokens[id] = content;
    tokenTypes[id] = special || chat.stops.includes(id) ? TOKEN_TYPES.control : TOKEN_TYPES.userDefined;
  }
  const getTokenId = (token?: string): number | undefined => (token ? tokenizer.idOf(token) : undefined);
  const bosId = getTokenId(leadingToken ?? namedTokens.bos_token);
  const [firstId] = chat.prompt([{ role: "user", content: "Hello" }]);
  return {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": preTokenizerName,
    "tokenizer.ggml.tokens": tokens,
    "tokenizer.ggml.token_type": tokenTypes,
    "tokenizer.ggml.merges": merges.map((merge) => (Array.isArray(merge) ? merge.join(" ") : merge)),
    // Without one, llama.cpp would default to GPT-2's id 11.
    "tokenizer.ggml.bos_token_id": bosId ?? chat.stops.at(-1),
    "tokenizer.ggml.add_bos_token": leadingToken !== undefined && firstId === bosId,
    "tokenizer.ggml.padding_token_id": getTokenId(namedTokens.pad_token),
    // llama.cpp stops at these three, and Ollama at the list.
    "tokenizer.ggml.eos_token_id": chat.stops[0],
    "tokenizer.ggml.eot_token_id": chat.stops[1],
    "tokenizer.ggml.eom_token_id": chat.stops[2],
    "tokenizer.ggml.eos_token_ids": Int32Array.from(chat.stops),
    "tokenizer.chat_template": chatTemplate,
  };
}
