// Converts text to token ids and token ids to drafts. Training and sampling share it, so they see the same tokens.
import {
  type Draft,
  type Format,
  formatResponse,
  joinSegments,
  listTags,
  parseDraft,
  type Segment,
  splitByTags,
  THINK,
} from "../../method/format.ts";
import { type Example, type Message, type Prompt, toMessages } from "../../method/prompt.ts";
import { detectLanguage } from "../../method/text.ts";
import { parseUnplannedReply } from "../../method/think-block.ts";
import { range } from "../../util/numbers.ts";
import type { ReaderVersion } from "../config/reader-version.ts";
import { CONTINUATION, loadTokenizer, type Tokenizer } from "../tokenizer/tokenizer.ts";
import { type Chat, type InheritedTokenizerSettings, loadChat } from "./chat.ts";

export interface RendererSettings {
  format: Format;
  /** Whether each tag is added to the vocabulary as one token. */
  addsTokens: boolean;
  /** What a chat template prints as today, YYYY-MM-DD. */
  date: string;
  inherited?: InheritedTokenizerSettings;
  /** The model was not trained by dpwriter, so a `<think>` that its template leaves open stays in the prompt. */
  foreign?: boolean;
  /** Default: the current version. */
  readerVersion?: ReaderVersion;
}

export function getCurrentDate(): string {
  return new Date().toISOString().slice(0, 10);
}

/** The settings for a model without a cold start, which writes no plan. */
export function getUntrainedSettings(): RendererSettings & { format: { aspects: [] } } {
  return { format: { layout: "answer", aspects: [] }, addsTokens: false, date: getCurrentDate(), foreign: true };
}

export async function loadRenderer(directory: string, settings: RendererSettings): Promise<Renderer> {
  const tags = settings.addsTokens ? listTags(settings.format) : [];
  const tokenizer = await loadTokenizer(
    directory,
    [...(settings.inherited?.tokens ?? []), ...tags],
    settings.readerVersion,
  );
  const chat = await loadChat(directory, tokenizer, settings);
  return new Renderer(tokenizer, chat, settings.format, settings.addsTokens, settings.foreign);
}

export class Renderer {
  readonly tokenizer: Tokenizer;
  readonly chat: Chat;
  readonly format: Format;
  readonly addsTokens: boolean;
  readonly keepsThinkPrefill: boolean;
  /** Empty unless `addsTokens` is set. */
  readonly tagIds: number[];
  /** Chooses the language of a prompt's labels. A stored run keeps the function that it started with. */
  detectLanguage = detectLanguage;

  constructor(tokenizer: Tokenizer, chat: Chat, format: Format, addsTokens: boolean, keepsThinkPrefill = false) {
    this.tokenizer = tokenizer;
    this.chat = chat;
    this.format = format;
    this.addsTokens = addsTokens;
    this.keepsThinkPrefill = keepsThinkPrefill;
    this.tagIds = addsTokens ? listTags(format).map((tag) => tokenizer.idOf(tag) as number) : [];
  }

  /** The tokens whose embeddings an adapter must train. A base model may never have seen its end-of-turn token. */
  get trainedTokens(): number[] {
    return [...this.tagIds, this.chat.endOfTurn];
  }

  prompt(prompt: Prompt): number[] {
    return this.encodeMessages(toMessages(prompt));
  }

  encodeMessages(messages: readonly Message[]): number[] {
    return this.keepsThinkPrefill ? this.chat.promptWithPrefill(messages) : this.chat.prompt(messages);
  }

  /** The opening of the think block in which a response starts; "" if it starts outside one. */
  get thinkPrefill(): string {
    return this.keepsThinkPrefill ? this.chat.thinkPrefill : "";
  }

  encode(segment: readonly Segment[]): number[] {
    const segmentParts = this.addsTokens ? segment : [joinSegments(segment)];
    return segmentParts.flatMap((piece) =>
      typeof piece === "string"
        ? this.tokenizer.encode(CONTINUATION + piece)
        : (this.tokenizer.idOf(piece.tag) as number),
    );
  }

  /** Encodes an SFT example. The loss covers the response and the end-of-turn token. */
  example(example: Example): { tokens: number[]; trained: number[] } {
    const { plan = {}, reasoning = "", answer = "" } = example;
    const prompt = this.prompt(example);
    const segments = formatResponse({ plan, reasoning, answer }, this.format, this.detectLanguage(example.instruction));
    const response = [...segments.flatMap((segment) => this.encode(segment)), this.chat.endOfTurn];
    return { tokens: [...prompt, ...response], trained: range(response.length, prompt.length) };
  }

  /** Parses `response`. Every control token counts as a tag, so an unexpected one is a format error. */
  parse(response: readonly number[], truncated: boolean): Draft {
    const { tokenizer, chat, format } = this;
    const ids = chat.stops.includes(response[response.length - 1]) ? response.slice(0, -1) : response;
    const segmentParts: Segment[] = [];
    let start = 0;
    for (let end = 0; end <= ids.length; end++) {
      if (end < ids.length && !tokenizer.isControl(ids[end])) continue;
      segmentParts.push(
        ...splitByTags(tokenizer.decode(ids.slice(start, end)), this.addsTokens ? [] : listTags(format)),
      );
      if (end < ids.length) segmentParts.push({ tag: tokenizer.decode([ids[end]]) });
      start = end + 1;
    }
    if (format.layout !== "answer") return parseDraft(segmentParts, format, truncated);

    // The model's own think tags may be control tokens or text.
    const draft = parseUnplannedReply(joinSegments(segmentParts), truncated, this.thinkPrefill);
    const tags = segmentParts.flatMap((piece) => (typeof piece === "string" ? [] : piece.tag));
    const strayTag = tags.find((tag) => tag !== THINK.open && tag !== THINK.close);
    return strayTag ? { ...draft, problem: `${strayTag} is out of place` } : draft;
  }
}
