// Drafts from a sampler of token ids, plain or branched. The ids that were sampled are never encoded again.

import type { SamplingSettings } from "../clients/types.ts";
import type { Continuation, SampleRequest, Sampler, Sequence } from "../engine/types.ts";
import type { Aspect } from "../method/aspects.ts";
import { type Branching, branch, type Planner, type Proposal, type Round } from "../method/branching.ts";
import {
  type Draft,
  formatAspectBody,
  formatAspectOpening,
  getClosingTag,
  getPlannedAspects,
  type Segment,
  THINK_OPENING,
} from "../method/format.ts";
import type { Prompt } from "../method/prompt.ts";
import type { Language } from "../method/text.ts";
import type { Renderer } from "../model/chat/renderer.ts";
import { mean, range } from "../util/numbers.ts";
import { deriveSeed } from "../util/random.ts";

/** The prompt and the response so far. Forced tokens were not sampled, so they carry no policy loss. */
export interface Trace extends Sequence {
  /** Of each trained token. */
  logprobs: readonly number[];
  /** The positions of the format tokens that branching forced, which plain sampling must generate itself. */
  scaffold?: readonly number[];
}

export interface Rollout extends Draft {
  trace: Trace;
}

export interface DraftSettings extends SamplingSettings {
  /** Of the whole response, plan included. */
  maxTokens: number;
  seed: number;
  signal?: AbortSignal;
  /** Called as a draft grows, with its whole response so far. Returning STOP_DECODING ends that draft. */
  onResponse?: (draft: number, response: readonly number[]) => unknown;
}

export interface PlanSettings extends Omit<Branching, "aspects"> {
  /** Of one aspect. */
  aspectTokens: number;
  /** For the plan. Default: the draft's settings. */
  planSampling?: SamplingSettings;
}

export class RolloutGenerator {
  readonly sampler: Sampler;
  readonly renderer: Renderer;

  constructor(sampler: Sampler, renderer: Renderer) {
    this.sampler = sampler;
    this.renderer = renderer;
  }

  /** Plain sampling: nothing is forced. */
  async sample(prompt: Prompt, count: number, settings: DraftSettings): Promise<Rollout[]> {
    const start = { tokens: this.renderer.prompt(prompt), trained: [], logprobs: [] };
    return this.completeDrafts([start], count, start.tokens.length, settings);
  }

  async branch(
    prompt: Prompt,
    planning: PlanSettings,
    settings: DraftSettings,
  ): Promise<{ drafts: Rollout[]; rounds: Round[]; formatCorrections: Trace[] }> {
    const promptTokens = this.renderer.prompt(prompt);
    const planner = new TokenPlanner(
      this,
      promptTokens,
      this.renderer.detectLanguage(prompt.instruction),
      planning,
      settings,
    );
    const { plans, rounds } = await branch(planner, { ...planning, aspects: getPlannedAspects(this.renderer.format) });
    const drafts = await this.completeDrafts(plans, 1, promptTokens.length, settings);
    return { drafts, rounds, formatCorrections: planner.formatCorrections };
  }

  private async completeDrafts(
    prefixTraces: readonly Trace[],
    count: number,
    promptLength: number,
    settings: DraftSettings,
  ): Promise<Rollout[]> {
    const { onResponse } = settings;
    const responses = prefixTraces.flatMap(({ tokens }) => range(count).map(() => tokens.slice(promptLength)));
    function appendToken(draft: number, token: number): unknown {
      responses[draft].push(token);
      return onResponse?.(draft, responses[draft]);
    }
    const requests = prefixTraces.map(
      ({ tokens }, index): SampleRequest => ({
        ...pickSamplingSettings(settings),
        prefix: tokens,
        seeds: range(count).map((i) => deriveSeed(settings.seed, index, i)),
        maxTokens: Math.max(1, promptLength + settings.maxTokens - tokens.length),
        stops: this.renderer.chat.stops,
        onToken: onResponse && ((i, token) => appendToken(index * count + i, token)),
      }),
    );
    const continuations = await this.sampler.sample(requests, settings.signal);
    return continuations.flatMap((startContinuations, index) =>
      startContinuations.map((continuation) => {
        const trace = appendSampled(prefixTraces[index], continuation);
        return { ...this.renderer.parse(trace.tokens.slice(promptLength), continuation.stop === "length"), trace };
      }),
    );
  }
}

class TokenPlanner implements Planner<Trace> {
  private readonly generator: RolloutGenerator;
  private readonly promptTokens: readonly number[];
  private readonly language: Language;
  private readonly planSettings: PlanSettings;
  private readonly settings: DraftSettings;
  readonly start: Trace;
  /** Candidates that ended in a wrong tag, with the correct tag forced. There are at most `groupSize`. */
  readonly formatCorrections: Trace[] = [];
  private readonly renderer: Renderer;
  private readonly encodingCache = new Map<string, number[]>();

  constructor(
    generator: RolloutGenerator,
    promptTokens: readonly number[],
    language: Language,
    planSettings: PlanSettings,
    settings: DraftSettings,
  ) {
    this.generator = generator;
    this.promptTokens = promptTokens;
    this.language = language;
    this.planSettings = planSettings;
    this.settings = settings;
    this.renderer = generator.renderer;
    this.start = appendFormatTokens(
      { tokens: promptTokens, trained: [], logprobs: [] },
      this.renderer.encode(THINK_OPENING),
    );
  }

  async propose(parents: readonly Trace[], aspect: Aspect, count: number): Promise<Proposal<Trace>[][]> {
    const { renderer, settings, planSettings } = this;
    const prefixes = parents.map((parent) => this.openAspect(parent, aspect));
    const requests = prefixes.map(
      ({ tokens }, parent): SampleRequest => ({
        ...pickSamplingSettings(planSettings.planSampling ?? settings),
        prefix: tokens,
        seeds: range(count).map((child) => deriveSeed(settings.seed, aspect.tag, parent, child)),
        maxTokens: Math.max(
          1,
          Math.min(planSettings.aspectTokens, this.promptTokens.length + settings.maxTokens - tokens.length),
        ),
        // After any tag but its own, a candidate can no longer be valid.
        stops: [...renderer.tagIds, ...renderer.chat.stops],
        stopTexts: renderer.addsTokens ? [] : [getClosingTag(aspect)],
      }),
    );
    const sampled = await this.generator.sampler.sample(requests, settings.signal);
    return sampled.map((children, parent) =>
      children.map((child) => this.closeAspect(prefixes[parent], aspect, child)),
    );
  }

  pin(parent: Trace, aspect: Aspect, text: string): Trace {
    return appendForced(
      this.openAspect(parent, aspect),
      this.renderer.encode(formatAspectBody(aspect, this.language, text)),
    );
  }

  unitsOf(text: string): number[] {
    return this.renderer.encode(formatAspectBody(this.renderer.format.aspects[0], this.language, text).slice(0, 1));
  }

  private openAspect(parent: Trace, aspect: Aspect): Trace {
    return appendFormatTokens(parent, this.encode(formatAspectOpening(aspect, this.language)));
  }

  /** A candidate that did not close itself is closed by force, without the token that wrongly stopped it. */
  private closeAspect(prefix: Trace, aspect: Aspect, child: Continuation): Proposal<Trace> {
    const { tokenizer, addsTokens } = this.renderer;
    const tag = getClosingTag(aspect);
    const last = child.tokens[child.tokens.length - 1];
    const endsWithControlToken = child.stop === "stop" && tokenizer.isControl(last);
    const body = endsWithControlToken ? child.tokens.slice(0, -1) : child.tokens;
    const decoded = tokenizer.decode(body);
    const hasTextTag = !addsTokens && !endsWithControlToken && decoded.includes(tag);
    const closed = addsTokens ? last === tokenizer.idOf(tag) : hasTextTag;
    const text = hasTextTag ? decoded.slice(0, decoded.indexOf(tag)) : decoded;

    if (
      endsWithControlToken &&
      !closed &&
      body.length > 0 &&
      this.formatCorrections.length < this.planSettings.groupSize
    ) {
      const correction = appendForced({ ...prefix, trained: [], logprobs: [] }, body);
      this.formatCorrections.push(appendFormatTokens(correction, this.encode([{ tag }])));
    }
    const sampledContinuation = closed ? child : { tokens: body, logprobs: child.logprobs.slice(0, body.length) };
    // The last token of a plain-text tag may already include the newline.
    const suffix = closed ? [hasTextTag && decoded.endsWith("\n") ? "" : "\n"] : [{ tag }, "\n"];
    let tagTokenCount = hasTextTag ? 1 : 0;
    while (hasTextTag && !tokenizer.decode(body.slice(-tagTokenCount)).includes(tag)) tagTokenCount++;
    const buildState = (): Trace =>
      (closed ? appendFormatTokens : appendForced)(appendSampled(prefix, sampledContinuation), this.encode(suffix));
    return {
      text: text.replace(/^ +| +$/g, ""),
      units: body.slice(0, body.length - tagTokenCount),
      logprob: mean(child.logprobs),
      closed,
      // Lazy, since only selected candidates need their full trajectory.
      get state() {
        return buildState();
      },
    };
  }

  /** Memoized, since every plan forces the same few segments. */
  private encode(segments: readonly Segment[]): number[] {
    return this.encodingCache.getOrInsertComputed(JSON.stringify(segments), () => this.renderer.encode(segments));
  }
}

function pickSamplingSettings({ temperature, topK, topP, minP }: SamplingSettings): SamplingSettings {
  return { temperature, topK, topP, minP };
}

function appendForced(trace: Trace, tokens: readonly number[]): Trace {
  return { ...trace, tokens: trace.tokens.concat(tokens) };
}

function appendFormatTokens(trace: Trace, tokens: readonly number[]): Trace {
  const { scaffold = [] } = trace;
  return { ...appendForced(trace, tokens), scaffold: scaffold.concat(range(tokens.length, trace.tokens.length)) };
}

function appendSampled(trace: Trace, { tokens, logprobs }: Pick<Continuation, "tokens" | "logprobs">): Trace {
  return {
    ...trace,
    tokens: trace.tokens.concat(tokens),
    trained: trace.trained.concat(range(tokens.length, trace.tokens.length)),
    logprobs: trace.logprobs.concat(logprobs),
  };
}
