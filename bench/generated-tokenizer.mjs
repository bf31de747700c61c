// Tokenizers of any size, and texts for them. Every word is one token, so decoding and encoding preserves a length.
import { createRandom } from "../src/util/random.ts";

const CHAT_TEMPLATE =
  "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}" +
  "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";
/** The byte-level symbol of a space. */
const SPACE = "Ġ";
/** Texts use the first words only, which every full-size tokenizer here has. */
const TEXT_WORD_COUNT = 30_000;

/** a, b, …, z, aa, ab, …: each word's prefixes precede it. */
function getWord(index) {
  return (index < 26 ? "" : getWord(Math.floor(index / 26) - 1)) + String.fromCharCode(97 + (index % 26));
}

const listWords = (count) => Array.from({ length: count }, (_, index) => getWord(index));
const createVocabulary = (tokens) => Object.fromEntries(tokens.map((token, id) => [token, id]));

/** One text for each of `wordCounts`. Word frequencies follow Zipf's law, since tokenizers cache frequent words. */
export function generateTexts(wordCounts, seed) {
  const random = createRandom("bench", seed);
  const sampleWord = () => getWord(Math.floor(TEXT_WORD_COUNT ** random()) - 1);
  return wordCounts.map((length) => Array.from({ length }, sampleWord).join(" "));
}

/** Printable bytes map to themselves, and the others to code points from 256. */
function listByteSymbols() {
  let nextCodePoint = 256;
  const isPrintable = (byte) => (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  return Array.from({ length: 256 }, (_, byte) => String.fromCharCode(isPrintable(byte) ? byte : nextCodePoint++));
}

function createSpecialTokens(contents, firstId) {
  const flags = { special: true, single_word: false, lstrip: false, rstrip: false, normalized: false };
  return contents.map((content, index) => ({ id: firstId + index, content, ...flags }));
}

/** A post-processor that surrounds a text with special tokens. */
function createPostProcessor(openingTokens, closingTokens) {
  const toPiece = ({ content }) => ({ SpecialToken: { id: content, type_id: 0 } });
  const single = [...openingTokens.map(toPiece), { Sequence: { id: "A", type_id: 0 } }, ...closingTokens.map(toPiece)];
  const entries = [...openingTokens, ...closingTokens].map(({ id, content }) => [
    content,
    { id: content, ids: [id], tokens: [content] },
  ]);
  return {
    type: "TemplateProcessing",
    single,
    pair: [...single, { Sequence: { id: "B", type_id: 1 } }],
    special_tokens: Object.fromEntries(entries),
  };
}

/** The JSON files, by name, of a byte-level BPE tokenizer with `tokenCount` ids and a ChatML template. */
export function createBpeFiles(tokenCount, { appendsEndOfText = false } = {}) {
  const contents = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
  const specialTokens = createSpecialTokens(contents, tokenCount - contents.length);
  const words = listWords(tokenCount - contents.length - 256).map((word) => SPACE + word);
  const byteLevel = { type: "ByteLevel", add_prefix_space: false, trim_offsets: true, use_regex: true };
  return {
    "tokenizer.json": {
      version: "1.0",
      added_tokens: specialTokens,
      normalizer: null,
      pre_tokenizer: byteLevel,
      post_processor: appendsEndOfText ? createPostProcessor([], [specialTokens[0]]) : null,
      decoder: byteLevel,
      model: {
        type: "BPE",
        vocab: createVocabulary([...listByteSymbols(), ...words]),
        merges: words.map((word) => [word.slice(0, -1), word.at(-1)]),
      },
    },
    "tokenizer_config.json": {
      tokenizer_class: "PreTrainedTokenizerFast",
      pad_token: "<|endoftext|>",
      eos_token: "<|im_end|>",
      chat_template: CHAT_TEMPLATE,
    },
  };
}

/** The JSON files, by name, of BERT's tokenizer with `tokenCount` ids. */
export function createWordPieceFiles(tokenCount) {
  const contents = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];
  const specialTokens = createSpecialTokens(contents, 0);
  return {
    "tokenizer.json": {
      version: "1.0",
      added_tokens: specialTokens,
      normalizer: { type: "BertNormalizer", clean_text: true, handle_chinese_chars: true, lowercase: true },
      pre_tokenizer: { type: "BertPreTokenizer" },
      post_processor: createPostProcessor([specialTokens[2]], [specialTokens[3]]),
      decoder: { type: "WordPiece", prefix: "##", cleanup: true },
      model: {
        type: "WordPiece",
        unk_token: "[UNK]",
        continuing_subword_prefix: "##",
        max_input_chars_per_word: 100,
        vocab: createVocabulary([...contents, ...listWords(tokenCount - contents.length)]),
      },
    },
    "tokenizer_config.json": { tokenizer_class: "BertTokenizer", pad_token: "[PAD]", unk_token: "[UNK]" },
  };
}
