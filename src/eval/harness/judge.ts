import type { ChatModel, ChatRequest } from "../../clients/types.ts";
import type { Message } from "../../method/prompt.ts";
import type { EvalSampling } from "./drafts.ts";
import type { EvaluationReport } from "./report.ts";

interface JudgeRequest<T> extends EvalSampling {
  messages: Message[];
  /** Throws if `reply` has no valid verdict. */
  parse(reply: string): T;
}

/** Resolves to undefined if three replies in a row have no valid verdict. */
export type Judge = <T>(request: JudgeRequest<T>) => Promise<T | undefined>;

/** Records each judgment in `report`. `tokenLimit` overrides a request's `maxTokens`, reasoning tokens included. */
export function createJudge(
  chat: ChatModel,
  report: EvaluationReport,
  signal: AbortSignal,
  tokenLimit?: number,
): Judge {
  report.setup.judge = chat.name;
  return async <T>({ parse, maxTokens, ...request }: JudgeRequest<T>) => {
    const accept: ChatRequest<T>["accept"] = ({ text, stop }) => {
      if (stop === "length") throw new Error("the judgment is unfinished");
      return parse(text);
    };
    const limits = { maxTokens: tokenLimit ?? maxTokens, allowReasoningTokens: !tokenLimit };
    const result = await chat.ask({ ...request, ...limits, accept }, signal);
    return report.recordJudgment(result.failure === undefined ? result.value : undefined, result.failure);
  };
}
