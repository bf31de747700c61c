// A table for each evaluation, with a row for each run that had it.
import type { VNode } from "preact";
import type { ResultTable } from "../protocol.ts";

export function Evaluations({ details }: { details: { name: string; tables: ResultTable[] }[] }): VNode {
  const runTables = details.flatMap(({ name, tables }) => tables.map((table) => ({ name, ...table })));
  return (
    <section aria-label="Evaluations">
      <div class="heading">
        <h3>Evaluations</h3>
        <span class="hint">
          {runTables.length > 0
            ? "With 95% intervals over prompts."
            : "None yet: give the recipe an eval section, or use dpwriter eval."}
        </span>
      </div>
      {[...new Set(runTables.map(({ title }) => title))].map((title) => {
        const rows = runTables.filter((table) => table.title === title);
        const columns = [...new Set(rows.flatMap(({ cells }) => Object.keys(cells)))];
        return (
          <div key={title} class="table">
            <table aria-label={title}>
              <thead>
                <tr>
                  {[title, ...columns].map((column) => (
                    <th key={column} scope="col">
                      {column}
                    </th>
                  ))}
                </tr>
              </thead>
              <tbody>
                {rows.map(({ name, cells }) => (
                  <tr key={name}>
                    <th scope="row">{name}</th>
                    {columns.map((column) => (
                      <td key={column}>
                        {cells[column]?.value ?? "–"} <small>{cells[column]?.interval}</small>
                      </td>
                    ))}
                  </tr>
                ))}
              </tbody>
            </table>
            {rows.map(({ name, notes }) => (
              <p key={name} class="hint">
                {name}: {notes.join(" ")}
              </p>
            ))}
          </div>
        );
      })}
    </section>
  );
}
