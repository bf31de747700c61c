import { join } from "node:path";
import { SettingError } from "../../util/errors.ts";
import { withErrorContext } from "../../util/files.ts";
import { READER_VERSION, type ReaderVersion } from "../config/reader-version.ts";
import type { AddedToken } from "./definition.ts";
import { readTokenizerFiles, type TokenizerFiles } from "./files.ts";
import { buildPatchedTokenizer } from "./library.ts";

/** A control token, and whether it consumes the whitespace before it and after it. */
export type ControlToken = Pick<AddedToken, "id"> & Partial<Pick<AddedToken, "lstrip" | "rstrip">>;

export interface Tokenizer {
  /** The version under which the model's files were read, which determines the ids. */
  readonly readerVersion: ReaderVersion;
  /** The highest id plus one, additions included. */
  readonly size: number;
  /** `size` without `addedTokens`. */
  readonly baseSize: number;
  /** The model's special tokens and the `addedTokens`, by their text. */
  readonly controls: ReadonlyMap<string, ControlToken>;
  /** The token, if any, that the reference tokenizer puts before every text. */
  readonly leadingToken?: string;
  /** Encodes plain text: never a control token and no BOS, so that a tag typed by a user stays text. */
  encode(text: string): number[];
  /** Exact, control tokens included. Ids without a token give no text. */
  decode(ids: ArrayLike<number>): string;
  idOf(token: string): number | undefined;
  /** Whether the id is a special token of the model or one of the `addedTokens`. */
  isControl(id: number): boolean;
}

/**
 * Put before a text that follows a control token; it encodes to nothing. SentencePiece tokenizers add a space at the
 * very start of a text, and must not add it there. Two lone surrogates occur in no well-formed text.
 */
export const CONTINUATION = "\udc00\udc00";
const CONTINUATION_ID = -1;

/** Tokens of `addedTokens` that the model already has as added tokens keep their id; the others are appended. */
export async function loadTokenizer(
  directory: string,
  addedTokens: readonly string[] = [],
  readerVersion: ReaderVersion = READER_VERSION,
): Promise<Tokenizer> {
  const files = await readTokenizerFiles(directory, readerVersion);
  return { ...createTokenizer(files, join(directory, "tokenizer.json"), addedTokens), readerVersion };
}

/** `source` names the definition in errors. */
export function createTokenizer(files: TokenizerFiles, source: string, addedTokens: readonly string[] = []): Tokenizer {
  const { definition, namedTokens, leadingToken } = files;
  const namedTokenTexts = Object.values(namedTokens);
  const isOrdinary = ({ special, content }: AddedToken): boolean =>
    !special && !namedTokenTexts.includes(content) && !addedTokens.includes(content);

  // The library receives only ordinary added tokens, so it cannot match a control token in a text.
  const marker = { id: CONTINUATION_ID, content: CONTINUATION, normalized: false };
  const ordinaryTokens = [...definition.added_tokens.filter(isOrdinary), marker];
  // The library barely validates a definition, so a malformed step may fail only on first use.
  const withTokenizerContext = <T>(action: () => T): T =>
    withErrorContext(`${source}: the tokenizer is damaged or unsupported`, action);
  const library = withTokenizerContext(() => buildPatchedTokenizer({ ...definition, added_tokens: ordinaryTokens }));

  const tokens = [...library.model.vocab];
  const controls = new Map<string, ControlToken>();
  for (const token of namedTokenTexts) {
    const id = library.token_to_id(token);
    if (id !== undefined) controls.set(token, { id });
  }
  for (const token of definition.added_tokens) {
    tokens[token.id] = token.content;
    if (!isOrdinary(token)) controls.set(token.content, token);
  }
  const baseSize = tokens.length;
  for (const token of addedTokens) {
    if (token === "") throw new SettingError("An added token cannot be empty");
    if (!controls.has(token)) controls.set(token, { id: tokens.push(token) - 1 });
  }
  const controlIds = new Set(Array.from(controls.values(), ({ id }) => id));

  const { decoder } = library;
  // The decoder copies added tokens verbatim and maps other tokens to bytes. It searches this list for every token, so
  // tokens in printable ASCII, which decode identically either way, are omitted.
  const literals = [...ordinaryTokens.map(({ content }) => content), ...controls.keys()];
  if (decoder) decoder.added_tokens = literals.filter((text) => /[^!-~]/.test(text)).map((content) => ({ content }));

  /** Merges can still produce a control token that is in the BPE vocabulary; it is then split into characters. */
  function toPlainIds(id: number): number | number[] {
    if (id === CONTINUATION_ID) return [];
    if (tokens[id] === undefined) throw new Error("it has no token for some of a text");
    if (!controlIds.has(id) || id === library.model.unk_token_id) return id;
    return [...tokens[id]].flatMap((character) => library.token_to_id(character) ?? []);
  }

  function decode(ids: ArrayLike<number>): string {
    const pieces = Array.from(ids, (id) => tokens[id]).filter(Boolean);
    return decoder && pieces.length > 0 ? withTokenizerContext(() => decoder.decode(pieces)) : pieces.join(" ");
  }

  return {
    readerVersion: READER_VERSION,
    size: tokens.length,
    baseSize,
    controls,
    leadingToken,
    encode: (text) =>
      withTokenizerContext(() => library.encode(text, { add_special_tokens: false }).ids.flatMap(toPlainIds)),
    decode:
      (definition as { decoder?: { type?: string } }).decoder?.type === "ByteLevel"
        ? createCachedDecoder(decode, tokens.length)
        : decode,
    idOf: (token) => controls.get(token)?.id ?? library.token_to_id(token),
    isControl: (id) => controlIds.has(id),
  };
}

/** Caches the text of each byte-level token that consists of complete characters. Other tokens are decoded in runs. */
function createCachedDecoder(decode: Tokenizer["decode"], size: number): Tokenizer["decode"] {
  // Null for a token that holds part of a character, or nothing.
  const texts = new Array<string | null | undefined>(size).fill(undefined);
  return (ids) => {
    const parts: string[] = [];
    let pendingIds: number[] = [];
    for (let i = 0; i < ids.length; i++) {
      let text = texts[ids[i]];
      if (text === undefined) {
        const tokenText = decode([ids[i]]);
        text = tokenText === "" || tokenText.includes("\ufffd") ? null : tokenText;
        if (ids[i] >= 0 && ids[i] < size) texts[ids[i]] = text;
      }
      if (text === null) pendingIds.push(ids[i]);
      else if (pendingIds.length === 0) parts.push(text);
      else {
        parts.push(decode(pendingIds), text);
        pendingIds = [];
      }
    }
    return parts.join("") + (pendingIds.length > 0 ? decode(pendingIds) : "");
  };
}
