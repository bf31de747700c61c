// Estimates the teacher's calls and tokens without sending a request.
import type { Example } from "../method/prompt.ts";
import { type AnnotationSettings, estimateTokenCount, getCallAspects, listRequiredCalls } from "./annotate.ts";
import { buildTeacherPrompt } from "./prompts.ts";

/** Assumed response lengths, in tokens. */
const REASONING_TOKENS = 400;
const ASPECT_TOKENS = 60;

/** Assumes no retries and no cached responses. */
export interface TeacherEstimate {
  rows: number;
  calls: number;
  promptTokens: number;
  completionTokens: number;
  /** Present if the teacher's settings have `prices`. */
  cost?: number;
}

export function addToEstimate(estimate: TeacherEstimate, example: Example, settings: AnnotationSettings): void {
  const { format, templates } = settings;
  const reasoningTokens = example.reasoning ? estimateTokenCount(example.reasoning) : REASONING_TOKENS;
  const planTokens = getCallAspects("plan", example, format).length * ASPECT_TOKENS;
  const responseTokens = { reasoning: reasoningTokens, plan: planTokens, revision: reasoningTokens + planTokens };
  estimate.rows++;
  for (const call of listRequiredCalls(example, format)) {
    const prompt = buildTeacherPrompt(call, example, getCallAspects(call, example, format), templates);
    const pendingTokens = call === "revision" ? planTokens + (example.reasoning ? 0 : reasoningTokens) : 0;
    estimate.calls++;
    estimate.promptTokens += estimateTokenCount(prompt) + pendingTokens;
    estimate.completionTokens += responseTokens[call];
  }
}
