import type { VNode } from "preact";
import { useState } from "preact/hooks";
import type { DraftView, ModelChoice, WriteRequestBody } from "../protocol.ts";
import { fetchJson, useFetch } from "./api.ts";
import { BusyIndicator, detectLanguage, EmptyState, ErrorAlert } from "./components.tsx";
import { Composer } from "./composer.tsx";
import { Drafts } from "./drafts.tsx";
import { type Generation, type GenerationStore, useGenerations } from "./generations.ts";
import { History } from "./history.tsx";
import { NodeEditor } from "./node-editor.tsx";
import { useStored } from "./storage.ts";
import { type PlanNode, Tree } from "./tree.tsx";

const DEFAULT_REQUEST: WriteRequestBody = {
  model: "",
  prompt: "",
  n: 4,
  temperature: 0.7,
  maxTokens: 1024,
  pinned: {},
  unlike: [],
  compare: false,
};
const EXAMPLE_PROMPTS = [
  "Write a short poem about rain.",
  "Write the opening of a story set in a lighthouse.",
  "写一首关于秋天的短诗。",
];

export function WriteView({ hidden }: { hidden: boolean }): VNode {
  // Fetched again on returning from the Runs view, where a new model may have been trained.
  const models = useFetch(() => fetchJson<ModelChoice[]>("models"), `${hidden}`);
  const store = useGenerations();
  const [storedRequest, setRequest] = useStored("order", DEFAULT_REQUEST);
  const [selectedId, setSelectedId] = useStored("shown", 0);
  const [node, setNode] = useState<PlanNode>();
  const choices = models.value ?? [];
  const model = choices.find(({ id }) => id === storedRequest.model) ?? choices[0];
  const request = { ...storedRequest, model: model?.id ?? "" };
  const generation = store.generations.find(({ id }) => id === selectedId);

  function write(next: WriteRequestBody): void {
    setRequest({ ...next, unlike: [] });
    setSelectedId(store.write(next));
  }
  function openGeneration(other?: Generation): void {
    setRequest(other ? { ...other.order, unlike: [] } : { ...request, prompt: "", pinned: {} });
    setSelectedId(other?.id ?? 0);
  }

  return (
    <div class="view" hidden={hidden}>
      <main>
        <ErrorAlert>{models.error}</ErrorAlert>
        <ErrorAlert>
          {store.isStorageFull &&
            "The browser's storage is full, so this will not survive a reload. Export your favourites, and delete old takes."}
        </ErrorAlert>
        <Composer
          request={request}
          models={choices}
          aspects={generation?.aspects ?? []}
          isBusy={!!store.active}
          onChange={setRequest}
          onWrite={() => write(request)}
          onStop={store.stop}
        />
        {generation ? (
          <GenerationView
            generation={generation}
            store={store}
            onPick={setNode}
            onMore={(unlike) => write({ ...generation.order, unlike })}
          />
        ) : (
          <EmptyState title="One prompt, several plans">
            <p>
              The model proposes many ways to settle each aspect of a plan. The most different are kept, and each plan
              becomes a draft.
            </p>
            <div class="actions">
              {EXAMPLE_PROMPTS.map((prompt) => (
                <button
                  key={prompt}
                  type="button"
                  lang={detectLanguage(prompt)}
                  onClick={() => setRequest({ ...request, prompt })}
                >
                  {prompt}
                </button>
              ))}
            </div>
          </EmptyState>
        )}
      </main>
      <History store={store} selected={generation} onOpen={openGeneration} />
      {node && generation && (
        <NodeEditor
          node={node}
          aspects={generation.aspects}
          onPin={(pin) => setRequest({ ...request, pinned: { ...request.pinned, ...pin } })}
          onBranch={(pins) =>
            write({ ...request, prompt: generation.order.prompt, pinned: { ...request.pinned, ...pins } })
          }
          onClose={() => setNode(undefined)}
        />
      )}
    </div>
  );
}

interface GenerationViewProps {
  generation: Generation;
  store: GenerationStore;
  onPick(node: PlanNode): void;
  onMore(unlike: WriteRequestBody["unlike"]): void;
}

function GenerationView({ generation, store, onPick, onMore }: GenerationViewProps): VNode {
  const { id, order, aspects, rounds, branch, plain, favourites, done, error } = generation;
  const status = store.active?.id === id ? store.active.status : undefined;
  const plans = (branch?.drafts ?? []).map(({ plan }) => plan).filter((plan) => Object.keys(plan).length > 0);

  function renderFavouriteButton({ repeats, problem, cut }: DraftView, index: number): VNode {
    const isFavourite = favourites.includes(index);
    const toggled = isFavourite ? favourites.filter((other) => other !== index) : [...favourites, index];
    return (
      <button
        type="button"
        class="quiet"
        aria-pressed={isFavourite}
        title="Whole, well-formed drafts can be exported as training rows"
        disabled={!repeats || !!problem || cut}
        onClick={() => store.update(id, (current) => ({ ...current, favourites: toggled }))}
      >
        {isFavourite ? "★" : "☆"} Favourite
      </button>
    );
  }

  return (
    <>
      <ErrorAlert>{error}</ErrorAlert>
      {status && <BusyIndicator>{status}…</BusyIndicator>}
      {!status && !done && !error && <p class="hint">Stopped before it was finished.</p>}
      {(rounds.length > 0 || (status && aspects.length > 0)) && (
        <Tree aspects={aspects} rounds={rounds} isSampling={!!status && !branch} onPick={onPick} />
      )}
      <div class={order.compare ? "sets compared" : "sets"}>
        {branch && (
          <Drafts
            title={order.compare ? "Branching" : "Drafts"}
            set={branch}
            isBranched
            renderFooter={renderFavouriteButton}
          />
        )}
        {plain && <Drafts title="Plain sampling" set={plain} isBranched={false} />}
      </div>
      {done && plans.length > 0 && (
        <p>
          <button type="button" onClick={() => onMore([...order.unlike, ...plans])}>
            More, unlike these
          </button>
        </p>
      )}
    </>
  );
}
