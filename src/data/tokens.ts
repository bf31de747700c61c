// Tokenizes rows as training does, for `data inspect --model`.
import { DEFAULT_ASPECTS } from "../method/aspects.ts";
import { type Format, findMissingSection, LAYOUTS, type Layout } from "../method/format.ts";
import type { Example } from "../method/prompt.ts";
import { loadRenderer } from "../model/chat/renderer.ts";
import { getTrainingRendererSettings, locateModel } from "../model/checkpoint/metadata.ts";
import type { JobOptions } from "../util/progress.ts";

export interface TokenSpan {
  text: string;
  ids: number[];
}

export interface RowTokens {
  prompt: TokenSpan;
  /** The tokens that carry the loss. Absent if the row lacks a part of the layout. */
  trained?: TokenSpan;
}

function satisfiesFormat(example: Example, format: Format): boolean {
  return Boolean(example.answer) && !findMissingSection(example, format);
}

/** A run has its own format. Any other model uses the most complete layout that one of `examples` satisfies. */
export async function loadRowTokenizer(
  model: string,
  examples: readonly Example[],
  { aspects = DEFAULT_ASPECTS, ...options }: JobOptions & Partial<Pick<Format, "aspects">>,
): Promise<{ format: Format; tokenizeRow(example: Example): RowTokens }> {
  const { directory, checkpoint } = await locateModel(model, options);
  const isSatisfied = (layout: Layout): boolean =>
    examples.some((example) => satisfiesFormat(example, { layout, aspects }));
  const defaultFormat = { layout: LAYOUTS.find(isSatisfied) ?? "answer", aspects };
  const renderer = await loadRenderer(directory, getTrainingRendererSettings(checkpoint, defaultFormat));
  const createSpan = (ids: number[]): TokenSpan => ({ text: renderer.tokenizer.decode(ids), ids });
  return {
    format: renderer.format,
    tokenizeRow(example) {
      if (!satisfiesFormat(example, renderer.format)) return { prompt: createSpan(renderer.prompt(example)) };
      const { tokens, trained } = renderer.example(example);
      return {
        prompt: createSpan(tokens.slice(0, trained[0])),
        trained: createSpan(trained.map((index) => tokens[index])),
      };
    },
  };
}
