import { v1 } from '../../../proto/contract.js';
import { openSource } from '../../ground/checkpoint/source.js';
import { internal, Refusal } from '../../ground/refusal.js';
import { ADAPTER_WEIGHTS, isUnset, readAdapterConfig } from '../../model/weights/adapter-config.js';
import { AdapterShelf } from '../adapter-shelf.js';
import { type EngineClient, EngineError } from './engine-client.js';
import type { EngineDialect } from './engine-dialect.js';

/**
 * An adapter in another engine, which must see the kept folder at the worker's own path. Each version has its own name
 * there, so a request can neither meet another version nor share its prefixes.
 */
export class EngineAdapter {
  private readonly name: string;
  private placed = false;
  private reloading?: Promise<void>;

  constructor(
    private readonly client: EngineClient,
    private readonly dialect: EngineDialect['adapters'],
    digest: string,
    private readonly folder: string,
  ) {
    this.name = `tokenwire-${digest}`;
  }

  /** Has the engine load it, unless it has done so before. */
  async place(): Promise<void> {
    if (!this.placed) await this.load();
    this.placed = true;
  }

  private async load(): Promise<void> {
    const { routes, needs } = this.dialect;
    try {
      const body = { lora_name: this.name, lora_path: this.folder };
      await this.client.text(`${routes}/load_lora_adapter`, body, { admin: this.dialect.admin });
    } catch (error) {
      if (!(error instanceof EngineError)) throw error;
      // The engine may have outlived a worker.
      if (error.status === 400 && error.message.includes(this.name) && /already (been )?loaded/.test(error.message))
        return;
      throw new Refusal(`${error.message} (It needs ${needs}, and the worker's path to the kept adapters.)`);
    }
  }

  /** One that stays behind only takes memory. */
  unload(): void {
    this.client
      .text(`${this.dialect.routes}/unload_lora_adapter`, { lora_name: this.name }, { admin: this.dialect.admin })
      .catch(() => {});
  }

  /**
   * Runs a request under the engine's name for the adapter. An engine brings back one that it has evicted, but not one
   * that it has lost by a restart or by somebody's unloading it. It says so before it samples anything.
   */
  async use<Result>(run: (name: string) => Promise<Result>): Promise<Result> {
    try {
      return await run(this.name);
    } catch (error) {
      if (!(error instanceof EngineError && this.dialect.unknown.test(error.message))) throw error;
    }
    this.reloading ??= this.load().finally(() => {
      this.reloading = undefined;
    });
    await this.reloading.catch((error: Refusal) => {
      throw error.code === v1.ErrorCode.ERROR_CODE_INVALID ? internal(error.message) : error;
    });
    return run(this.name);
  }
}

/** Engines refuse these or pass over them. */
const OURS_ALONE = [
  'use_dora',
  'lora_bias',
  'modules_to_save',
  'trainable_token_indices',
  'alora_invocation_tokens',
  'use_bdlora',
] as const;
/** They skip a saved `base_layer.weight`, and whether they adapt the embedding and the head depends on the model. */
const PLAIN = /(^|\.)(layers|blocks|visual|vision_\w+|multi_modal_projector)\..*lora_[AB](\.\w+)?\.weight$/;

export function engineAdapters(client: EngineClient, { adapters }: EngineDialect, count: number) {
  const open = async (digest: string, folder: string) => {
    // An engine would load such an adapter, and compute something else than PEFT does.
    const source = openSource({ folder });
    const config = readAdapterConfig(source);
    const field = [...OURS_ALONE, ...adapters.ignores].find((each) => !isUnset(config[each]));
    const ignored = config.init_lora_weights === 'olora' ? 'this init_lora_weights' : field;
    if (ignored) throw new Refusal(`adapter_config.json: the engine does not support ${ignored}.`);
    const names = source.has(ADAPTER_WEIGHTS) ? [...source.tensors(ADAPTER_WEIGHTS).keys()] : [];
    const stray = names.find((name) => !PLAIN.test(name));
    if (stray)
      throw new Refusal(`${ADAPTER_WEIGHTS} has ${stray}, but the engine takes only the layers' lora_A and lora_B.`);
    return new EngineAdapter(client, adapters, digest, folder);
  };
  return new AdapterShelf(open, (adapter) => adapter.unload(), count);
}
