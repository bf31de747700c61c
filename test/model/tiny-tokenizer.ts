import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";

const CHATML_TEMPLATE =
  "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}" +
  "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

/** Like Qwen3's: cuts replies at </think>, drops earlier turns' reasoning, gives the last turn a think block. */
const QWEN3_TEMPLATE = String.raw`
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role == 'assistant' %}
    {%- set pieces = m.content.split('</think>') %}
    {%- if loop.last %}
      {%- set thought = pieces[0].split('<think>')[-1] if pieces | length > 1 else '' %}
      {{- '<think>\n' + thought.strip() + '\n</think>\n\n' }}
    {%- endif %}
    {{- pieces[-1].lstrip() }}
  {%- else %}
    {{- m.content }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}`;

/** Like Llama 3.2's: prints BOS, always opens with a system turn that holds today's date, and trims messages. */
const LLAMA3_TEMPLATE = String.raw`
{%- macro header(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{%- set today = strftime_now('%d %b %Y') if strftime_now is defined else 'unknown' %}
{{- bos_token + header('system') + 'Today: ' + today + '\n\n' }}
{%- if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% endif %}
{{- '<|eot_id|>' }}
{%- for m in messages if m.role != 'system' %}{{ header(m.role) + m.content | trim + '<|eot_id|>' }}{% endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}`;

interface Style {
  special: string[];
  /** Added tokens that are not special. */
  ordinary?: string[];
  config: { bos_token?: string; eos_token: string; pad_token?: string; chat_template: string };
}

const CHATML: Style = {
  special: ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
  config: { eos_token: "<|im_end|>", pad_token: "<|endoftext|>", chat_template: CHATML_TEMPLATE },
};

const STYLES = {
  chatml: CHATML,
  qwen3: { ...CHATML, ordinary: ["<think>", "</think>"], config: { ...CHATML.config, chat_template: QWEN3_TEMPLATE } },
  llama3: {
    special: ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    config: { bos_token: "<|begin_of_text|>", eos_token: "<|eot_id|>", chat_template: LLAMA3_TEMPLATE },
  },
} satisfies Record<string, Style>;

export interface TinyTokenizerOptions {
  /** Each becomes one token, and another with a leading space. Letters only: BPE never merges across word breaks. */
  words?: string[];
  style?: keyof typeof STYLES;
}

/** Writes a byte-level BPE tokenizer and returns its size. Ids: the 256 bytes by value, merges, added tokens. */
export async function writeTinyTokenizer(directory: string, options: TinyTokenizerOptions = {}): Promise<number> {
  const { special, ordinary = [], config }: Style = STYLES[options.style ?? "chatml"];
  const alphabet = createByteAlphabet();
  const texts = (options.words ?? []).flatMap((word) => [word, ` ${word}`]);
  const merges = learnMerges(texts.map((text) => Array.from(Buffer.from(text), (byte) => alphabet[byte])));
  const vocabulary = [...new Set([...alphabet, ...merges.map((pair) => pair.join(""))])];
  const added = [...special, ...ordinary].map((content, index) => ({
    id: vocabulary.length + index,
    content,
    special: special.includes(content),
    ...{ single_word: false, lstrip: false, rstrip: false, normalized: false },
  }));

  const byteLevel = { type: "ByteLevel", add_prefix_space: false, trim_offsets: true, use_regex: true };
  const definition = {
    version: "1.0",
    added_tokens: added,
    normalizer: null,
    pre_tokenizer: byteLevel,
    post_processor: config.bos_token ? createBosProcessor(config.bos_token, vocabulary.length) : null,
    decoder: byteLevel,
    model: { type: "BPE", vocab: Object.fromEntries(vocabulary.map((token, id) => [token, id])), merges },
  };
  await mkdir(directory, { recursive: true });
  await writeFile(join(directory, "tokenizer.json"), JSON.stringify(definition));
  const settings = { tokenizer_class: "PreTrainedTokenizerFast", ...config };
  await writeFile(join(directory, "tokenizer_config.json"), JSON.stringify(settings));
  return vocabulary.length + added.length;
}

/** Printable bytes stand for themselves; the others take the code points from 256 up. */
function createByteAlphabet(): string[] {
  let nextCodePoint = 256;
  const isPrintable = (byte: number): boolean => (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  return Array.from({ length: 256 }, (_, byte) => String.fromCharCode(isPrintable(byte) ? byte : nextCodePoint++));
}

/** Runs BPE on each word, adding a merge of the lowest priority whenever it stops short of one token. */
function learnMerges(words: string[][]): string[][] {
  const ranks = new Map<string, number>();
  for (const pieces of words) {
    while (pieces.length > 1) {
      const pairs = pieces.slice(1).map((piece, index) => `${pieces[index]} ${piece}`);
      const pairRanks = pairs.map((pair) => ranks.get(pair) ?? ranks.size);
      const best = pairRanks.indexOf(Math.min(...pairRanks));
      ranks.set(pairs[best], pairRanks[best]);
      pieces.splice(best, 2, pieces[best] + pieces[best + 1]);
    }
  }
  return [...ranks.keys()].map((pair) => pair.split(" "));
}

function createBosProcessor(token: string, id: number): object {
  const single = [{ SpecialToken: { id: token, type_id: 0 } }, { Sequence: { id: "A", type_id: 0 } }];
  const pair = [...single, { Sequence: { id: "B", type_id: 1 } }];
  const special_tokens = { [token]: { id: token, ids: [id], tokens: [token] } };
  return { type: "Sequence", processors: [{ type: "TemplateProcessing", single, pair, special_tokens }] };
}
