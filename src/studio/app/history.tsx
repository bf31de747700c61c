// The list of stored generations, and the export of their favourites.
import type { VNode } from "preact";
import { detectLanguage } from "./components.tsx";
import { formatTrainingRows, type Generation, type GenerationStore } from "./generations.ts";
import { downloadText } from "./storage.ts";

export function History({
  store,
  selected,
  onOpen,
}: {
  store: GenerationStore;
  selected?: Generation;
  onOpen(generation?: Generation): void;
}): VNode {
  const rows = formatTrainingRows(store.generations);
  const remove = ({ id, order }: Generation): void =>
    void (confirm(`Delete “${order.prompt.slice(0, 80)}” with its drafts and favourites?`) && store.remove(id));
  return (
    <aside aria-label="Takes">
      <div class="heading">
        <h3>Takes</h3>
        <button type="button" onClick={() => onOpen()}>
          New
        </button>
      </div>
      {store.generations.length === 0 && <p class="hint">What you write is kept here, in this browser.</p>}
      <ul class="list">
        {store.generations.map((generation) => (
          <li key={generation.id}>
            <button
              type="button"
              class="item"
              aria-current={generation === selected}
              onClick={() => onOpen(generation)}
            >
              <span lang={detectLanguage(generation.order.prompt)} title={generation.order.prompt}>
                {generation.order.prompt}
              </span>
              <small>{formatCaption(generation)}</small>
            </button>
            <button type="button" class="quiet" aria-label="Delete this take" onClick={() => remove(generation)}>
              ×
            </button>
          </li>
        ))}
      </ul>
      <button
        type="button"
        disabled={rows.length === 0}
        onClick={() => downloadText("favourites.jsonl", rows.join(""))}
      >
        Export favourites ({rows.length})
      </button>
    </aside>
  );
}

function formatCaption({ id, order, favourites }: Generation): string {
  const pinCount = Object.keys(order.pinned).length;
  const timestamp = new Date(id).toLocaleString(undefined, {
    month: "short",
    day: "numeric",
    hour: "numeric",
    minute: "2-digit",
  });
  const parts = [
    timestamp,
    pinCount && `${pinCount} pinned`,
    order.unlike.length && `unlike ${order.unlike.length}`,
    favourites.length && `★ ${favourites.length}`,
  ];
  return parts.filter(Boolean).join(" · ");
}
