// DeBERTa's tokenizer, which is published only as SentencePiece's spm.model: a protocol buffer.
import { readFile } from "node:fs/promises";
import { BinaryReader, WireType } from "@bufbuild/protobuf/wire";
import { FormatError, getErrorMessage } from "../../util/errors.ts";
import { createUnsupportedError } from "../config/model-config.ts";
import { createTokenizer, type Tokenizer } from "./tokenizer.ts";

export const SENTENCEPIECE_FILE = "spm.model";

/** Field numbers and values in sentencepiece_model.proto. */
const MODEL = { pieces: 1, trainer: 2, normalizer: 3 };
const PIECE = { text: 1, score: 2, kind: 3 };
const KIND = { normal: 1, unknown: 2, control: 3 };
const TRAINER_ALGORITHM = 3;
const UNIGRAM = 1;
const NORMALIZER_NAME = 1;

const WORD_SPLITTER = { type: "Split", pattern: { Regex: "[^ ]+" }, behavior: "Removed", invert: true };

/** As transformers converts it: an unknown character is the unknown token, not its bytes. */
export async function loadSentencePiece(file: string): Promise<Tokenizer> {
  const { pieces, algorithm, normalizer } = await readFile(file)
    .then(parseModel)
    .catch((cause) => {
      throw new FormatError(`${file}: cannot be read as a SentencePiece model (${getErrorMessage(cause)})`, { cause });
    });
  if (algorithm !== UNIGRAM) throw createUnsupportedError(file, `model type ${algorithm}`, "1, unigram");
  if (!/^(nmt_)?nfkc$/.test(normalizer))
    throw createUnsupportedError(file, `the normalizer "${normalizer}"`, "nmt_nfkc, nfkc");
  const definition = {
    model: {
      type: "Unigram",
      vocab: pieces.map(({ text, score }): [string, number] => [text, score]),
      unk_id: pieces.findIndex(({ kind }) => kind === KIND.unknown),
    },
    added_tokens: pieces.flatMap(({ text, kind }, id) =>
      kind === KIND.control ? { id, content: text, special: true, lstrip: false, rstrip: false } : [],
    ),
    normalizer: { type: "Precompiled" },
    pre_tokenizer: { type: "Sequence", pretokenizers: [WORD_SPLITTER, { type: "Metaspace" }] },
    post_processor: null,
    decoder: { type: "Metaspace", replacement: "▁" },
  };
  return createTokenizer({ definition, namedTokens: {} }, file);
}

interface SentencePieceModel {
  pieces: { text: string; score: number; kind: number }[];
  algorithm: number;
  normalizer: string;
}

function parseModel(bytes: Buffer): SentencePieceModel {
  const fields = readFields(bytes);
  const readMessages = (fieldNumber: number): Map<number, Buffer>[] =>
    fields.filter(([field]) => field === fieldNumber).map(([, value]) => new Map(readFields(value)));
  const pieces = readMessages(MODEL.pieces).map((piece) => ({
    text: piece.get(PIECE.text)?.toString() ?? "",
    score: piece.get(PIECE.score)?.readFloatLE() ?? 0,
    kind: piece.get(PIECE.kind)?.[0] ?? KIND.normal,
  }));
  const [trainer] = readMessages(MODEL.trainer);
  const [normalizer] = readMessages(MODEL.normalizer);
  if (!trainer || !normalizer || !pieces.some(({ kind }) => kind === KIND.unknown)) throw new Error("it is incomplete");
  return {
    pieces,
    algorithm: trainer.get(TRAINER_ALGORITHM)?.[0] ?? UNIGRAM,
    normalizer: normalizer.get(NORMALIZER_NAME)?.toString() ?? "",
  };
}

/** Returns the number and the raw value of each field of a protobuf message. */
function readFields(bytes: Buffer): [number, Buffer][] {
  const reader = new BinaryReader(bytes);
  const fields: [number, Buffer][] = [];
  while (reader.pos < reader.len) {
    const [fieldNumber, wireType] = reader.tag();
    const value = wireType === WireType.LengthDelimited ? reader.bytes() : reader.skip(wireType, fieldNumber);
    fields.push([fieldNumber, Buffer.from(value.buffer, value.byteOffset, value.length)]);
  }
  return fields;
}
