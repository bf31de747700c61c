// A generation (a "take" in the UI) is one write request with its results. Each has its own localStorage key, so that
// two tabs cannot overwrite each other's.
import { useRef, useState } from "preact/hooks";
import { getErrorMessage } from "../../util/errors.ts";
import type { Aspect, DraftSet, Round, WriteEvent, WriteRequestBody } from "../protocol.ts";
import { OFFLINE_MESSAGE, streamWriteEvents } from "./api.ts";
import { readAllStored, removeStored, writeStored } from "./storage.ts";

/** The keys are stored in localStorage. */
export interface Generation {
  /** The start time, in Unix milliseconds. */
  id: number;
  order: WriteRequestBody;
  aspects: readonly Aspect[];
  rounds: Round[];
  branch?: DraftSet;
  plain?: DraftSet;
  /** Indices into `branch.drafts`. */
  favourites: number[];
  done?: boolean;
  error?: string;
}

export interface GenerationStore {
  /** Newest first. */
  generations: Generation[];
  /** The generation in progress, and its status text. */
  active?: { id: number; status: string };
  /** Whether localStorage rejected the last change. */
  isStorageFull: boolean;
  write(order: WriteRequestBody): number;
  stop(): void;
  update(id: number, edit: (generation: Generation) => Generation): void;
  remove(id: number): void;
}

export function useGenerations(): GenerationStore {
  const [generations, setGenerations] = useState(() => readAllStored<Generation>("take.").sort((a, b) => b.id - a.id));
  const [active, setActive] = useState<GenerationStore["active"]>();
  const [isStorageFull, setStorageFull] = useState(false);
  const latest = useRef(generations);
  const controller = useRef<AbortController | undefined>(undefined);

  function replaceGenerations(next: Generation[]): void {
    latest.current = next;
    setGenerations(next);
  }

  function update(id: number, edit: (generation: Generation) => Generation): void {
    replaceGenerations(latest.current.map((generation) => (generation.id === id ? edit(generation) : generation)));
    const changed = latest.current.find((generation) => generation.id === id);
    if (changed) setStorageFull(!writeStored(`take.${id}`, changed));
  }

  async function consumeEvents(id: number, order: WriteRequestBody, signal: AbortSignal): Promise<void> {
    setActive({ id, status: "Starting" });
    try {
      for await (const event of streamWriteEvents(order, signal)) {
        update(id, (generation) => applyEvent(generation, event));
        const status = getStatusText(event);
        if (status) setActive({ id, status });
      }
    } catch (error) {
      const message = error instanceof TypeError ? OFFLINE_MESSAGE : getErrorMessage(error);
      if (!signal.aborted) update(id, (generation) => ({ ...generation, error: message }));
    }
    setActive((current) => (current?.id === id ? undefined : current));
  }

  return {
    generations,
    active,
    isStorageFull,
    update,
    write(order) {
      const id = Date.now();
      controller.current?.abort();
      controller.current = new AbortController();
      replaceGenerations([{ id, order, aspects: [], rounds: [], favourites: [] }, ...latest.current]);
      consumeEvents(id, order, controller.current.signal);
      return id;
    },
    stop: () => controller.current?.abort(),
    remove(id) {
      if (active?.id === id) controller.current?.abort();
      removeStored(`take.${id}`);
      replaceGenerations(latest.current.filter((generation) => generation.id !== id));
    },
  };
}

function applyEvent(generation: Generation, event: WriteEvent): Generation {
  if (event.type === "aspects") return { ...generation, aspects: event.aspects };
  if (event.type === "round") return { ...generation, rounds: [...generation.rounds, event.round] };
  if (event.type === "drafts") return { ...generation, [event.mode]: event.set };
  if (event.type === "error") return { ...generation, error: event.message };
  return event.type === "done" ? { ...generation, done: true } : generation;
}

function getStatusText(event: WriteEvent): string | undefined {
  if (event.type === "info" || event.type === "warning") return event.message;
  if (event.type === "progress") return `${event.task}: ${Math.round((100 * event.done) / (event.total || 1))}%`;
  return event.type === "drafts" && event.mode === "branch" ? "Writing" : undefined;
}

/** The favourites as JSONL that `sft.data` reads. */
export function formatTrainingRows(generations: readonly Generation[]): string[] {
  return generations.flatMap(({ order, branch, favourites }) =>
    (branch?.drafts ?? [])
      .filter((_, i) => favourites.includes(i))
      .map(
        ({ plan, reasoning, answer }) => `${JSON.stringify({ instruction: order.prompt, plan, reasoning, answer })}\n`,
      ),
  );
}
