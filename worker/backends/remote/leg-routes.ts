// Routed experts through another engine. It gives them only when a request ends, for all of that request's positions.
import { Column } from '../../../proto/columns.js';
import type { v1 } from '../../../proto/contract.js';
import { unavailable } from '../../ground/refusal.js';
import { type Chunk, type EngineDialect, type Leg, withSampling } from './engine-dialect.js';

/** Collects the rows of one leg, from its `routesFrom` on. */
export class LegRoutes {
  private readonly from: number;
  private positions: number;
  private values: Chunk['routes'];

  constructor(
    private readonly leg: Leg,
    private readonly routing: v1.Routing.$Properties,
  ) {
    this.from = leg.routesFrom ?? 0;
    this.positions = leg.inputIds.length - 1;
  }

  add({ tokens, routes }: Chunk): void {
    this.positions += tokens.length;
    this.values = routes ?? this.values;
  }

  /** For tokens that the engine did not draw: has it read all of these, and draw a token that nobody needs. */
  async read(dialect: EngineDialect, inputIds: number[]): Promise<void> {
    if (inputIds.length <= this.from) return;
    const plain = { columns: [], logprobs: null, givenTokenIds: [], temperature: 0 };
    const leg = {
      ...this.leg,
      submission: withSampling(this.leg.submission, plain),
      inputIds,
      maxTokens: 1,
      minTokens: 0,
    };
    this.positions = inputIds.length - 1;
    for await (const chunk of dialect.generate(leg)) this.add(chunk);
    if (this.positions < inputIds.length) throw unavailable('The engine broke off a request for routed experts.');
  }

  /** The rows up to the position `end`. */
  column(end: number): Column {
    const { from, positions, values = [] } = this;
    const shape = [this.routing.layers ?? 0, this.routing.perToken ?? 0];
    const column = new Column('routed_experts', from, shape);
    if (end <= from) return column;
    if (values.length !== (positions - from) * column.width) {
      throw new Error(
        `The engine sent ${values.length} routed experts, and not ${[positions - from, ...shape].join(' × ')}.`,
      );
    }
    column.pushRows(values);
    column.truncate(end);
    return column;
  }
}
