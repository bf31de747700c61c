// The teacher's three calls for one row: reasoning, a plan, and the reasoning revised to agree with the plan.
import type { ChatReply } from "../clients/response-cache.ts";
import type { ChatModel, ChatResult } from "../clients/types.ts";
import type { Aspect } from "../method/aspects.ts";
import { type Format, getPlannedAspects } from "../method/format.ts";
import type { Example } from "../method/prompt.ts";
import { deriveSeed } from "../util/random.ts";
import { buildTeacherPrompt, type TeacherCall } from "./prompts.ts";
import { createPlanSchema, parsePlanReply, parseReasoningReply } from "./replies.ts";
import type { DataSettings } from "./settings.ts";

export interface AnnotationSettings extends Pick<DataSettings, "templates" | "temperature" | "maxTokens" | "attempts"> {
  format: Format;
}

/** `requestFailed` means that no response was received, so a later build retries the row. */
export type AnnotationResult = { example: Example } | { reason: string; requestFailed?: boolean };

/** Returns the teacher calls for the parts that the layout requires and `example` lacks. */
export function listRequiredCalls(example: Example, format: Format): TeacherCall[] {
  const hasReasoning = format.layout.endsWith("reasoning");
  const calls: TeacherCall[] = [];
  if (hasReasoning && !example.reasoning) calls.push("reasoning");
  if (getCallAspects("plan", example, format).length > 0) calls.push("plan");
  if (format.layout === "plan+reasoning" && calls.length > 0) calls.push("revision");
  return calls;
}

/** The plan call requests only the aspects that the example lacks. */
export function getCallAspects(call: TeacherCall, { plan }: Example, format: Format): readonly Aspect[] {
  return getPlannedAspects(format).filter(({ tag }) => call !== "plan" || !plan?.[tag]);
}

/** A tokenizer-independent estimate: one token per four ASCII characters, and one per other character. */
export function estimateTokenCount(text: string): number {
  const nonAsciiCount = text.replace(/\p{ASCII}+/gu, "").length;
  return Math.ceil((text.length - nonAsciiCount) / 4 + nonAsciiCount);
}

export async function annotateExample(
  teacher: ChatModel,
  row: Example,
  settings: AnnotationSettings,
  signal?: AbortSignal,
): Promise<AnnotationResult> {
  let result: AnnotationResult = { example: row };
  for (const call of listRequiredCalls(row, settings.format)) {
    if ("example" in result) result = await requestAnnotation(teacher, call, result.example, settings, signal);
  }
  return result;
}

/**
 * Every response is cached before it is validated, so that an invalid one is not requested twice either.
 * A request depends only on the example, not on its position in the file or on the run's seed.
 */
async function requestAnnotation(
  teacher: ChatModel,
  call: TeacherCall,
  example: Example,
  { format, templates, temperature, attempts, ...settings }: AnnotationSettings,
  signal?: AbortSignal,
): Promise<AnnotationResult> {
  const aspects = getCallAspects(call, example, format);
  const content = buildTeacherPrompt(call, example, aspects, templates);
  let maxTokens = settings.maxTokens + (call === "revision" ? estimateTokenCount(example.reasoning ?? "") : 0);

  function parseReply({ text, stop }: ChatReply): ChatResult<Partial<Example>> {
    if (stop === "length") return { failure: `was cut off at ${maxTokens} tokens` };
    if (call === "plan") {
      const plan = parsePlanReply(text, example, aspects);
      return plan.failure === undefined ? { value: { plan: { ...example.plan, ...plan.value } } } : plan;
    }
    const reasoning = parseReasoningReply(text, example, aspects);
    return reasoning.failure === undefined ? { value: { reasoning: reasoning.value } } : reasoning;
  }

  for (let attempt = 1; ; attempt++) {
    const request = {
      messages: [{ role: "user", content } as const],
      schema: call === "plan" ? createPlanSchema(aspects) : undefined,
      seed: deriveSeed(content, attempt),
      // A greedy retry would return the same response.
      temperature: attempt === 1 ? temperature : Math.max(temperature, 0.5),
      maxTokens,
      accept: (reply: ChatReply) => reply,
    };
    const reply = await teacher.ask(request, signal);
    if (reply.failure !== undefined) return { reason: `no ${call} came: ${reply.failure}`, requestFailed: true };
    const part = parseReply(reply.value);
    if (part.failure === undefined) return { example: { ...example, ...part.value } };
    if (attempt === attempts) return { reason: `the teacher's ${call} ${part.failure} (attempts: ${attempts})` };
    if (reply.value.stop === "length") maxTokens *= 2;
  }
}
