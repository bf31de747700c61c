// Components and helpers that both views use.
import type { ComponentChildren, VNode } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";

type Children = { children: ComponentChildren };

/** The `lang` attribute, which selects fonts and line-breaking rules. */
export const detectLanguage = (text: string): string | undefined => (/\p{Script=Han}/u.test(text) ? "zh" : undefined);

export const formatFixed = (value: number | null | undefined, digits = 2): string => value?.toFixed(digits) ?? "–";

export function ErrorAlert({ children }: Partial<Children>): VNode | null {
  return children ? (
    <p class="problem" role="alert">
      {children}
    </p>
  ) : null;
}

export function BusyIndicator({ children }: Children): VNode {
  return (
    <p class="busy" role="status">
      {children}
    </p>
  );
}

export function EmptyState({ title, children }: Children & { title: string }): VNode {
  return (
    <div class="empty">
      <h2>{title}</h2>
      {children}
    </div>
  );
}

export function Field({ label, children }: Children & { label: string }): VNode {
  return (
    // biome-ignore lint/a11y/noLabelWithoutControl: the control is the child.
    <label class="field">
      <span>{label}</span>
      {children}
    </label>
  );
}

interface NumberProps {
  value: number;
  min: number;
  max: number;
  step?: "any";
  onChange(value: number): void;
}

/** Reports valid numbers only, and keeps partial input when the parent re-renders. */
export function NumberInput({ value, onChange, ...limits }: NumberProps): VNode {
  const [inputText, setInputText] = useState<string>();
  function handleInput(input: HTMLInputElement): void {
    setInputText(input.value);
    if (input.validity.valid) onChange(input.valueAsNumber);
  }
  return (
    <input
      type="number"
      required
      {...limits}
      value={inputText ?? value}
      onInput={(event) => handleInput(event.currentTarget)}
      onBlur={() => setInputText(undefined)}
    />
  );
}

export function Switch({ on, onChange, children }: Children & { on: boolean; onChange(on: boolean): void }): VNode {
  return (
    <label class="switch">
      <input type="checkbox" checked={on} onChange={(event) => onChange(event.currentTarget.checked)} />
      {children}
    </label>
  );
}

/** Open while it is rendered. The browser keeps the focus inside, and Escape closes it. */
export function Dialog({ title, onClose, children }: Children & { title: string; onClose(): void }): VNode {
  const dialog = useRef<HTMLDialogElement>(null);
  useEffect(() => {
    const opener = document.activeElement as HTMLElement | null;
    dialog.current?.showModal();
    return () => void setTimeout(() => opener?.focus());
  }, []);
  return (
    <dialog ref={dialog} aria-label={title} onClose={onClose}>
      <h2>{title}</h2>
      {children}
    </dialog>
  );
}
