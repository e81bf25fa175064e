// Sampling masks through vLLM. With --return-sampling-mask it sends one with every token, and takes only requests with
// a temperature and a top-k. Without that flag, the mask is read from the best tokens: filtered ones have no logprob.
import { wants } from '../../../proto/columns.js';
import { settingBoundToOutput, type v1 } from '../../../proto/contract.js';
import { Refusal } from '../../ground/refusal.js';
import { type Leg, refuser, type SampledToken, topLogprobs, withSampling } from './engine-dialect.js';

export interface MaskConfig {
  return_sampling_mask?: boolean;
  /** -1 is no limit. */
  max_logprobs?: number;
}

/** vLLM reads a top-k beyond the vocabulary as none. */
const EVERY_TOKEN = 2 ** 30;
const refuse = refuser('vllm');

export class VllmMasks {
  readonly all: boolean;
  /** A list starts with the sampled token, which takes one place. */
  private readonly mostListed: number;

  constructor({ return_sampling_mask = false, max_logprobs = 20 }: MaskConfig) {
    this.all = return_sampling_mask;
    this.mostListed = max_logprobs < 0 ? Infinity : max_logprobs - 1;
  }

  check(submission: v1.Submission): void {
    const { sampling } = submission;
    const setting = settingBoundToOutput(submission);
    const reads = sampling.logprobs !== null || wants(sampling, 'loss_mask');
    const flag = 'its engine runs with --return-sampling-mask';
    refuse(
      this.all && sampling.temperature === 0 && reads && Boolean(setting),
      'temperature',
      `0 with logprobs and ${setting}, as ${flag}`,
    );
    if (!this.listsMask(sampling)) return;
    const unless = wants(sampling, 'sampling_mask_logprobs') ? "and each of its tokens' logprobs" : `unless ${flag}`;
    const tooWide = sampling.topK === 0 || sampling.topK >= this.mostListed;
    refuse(
      tooWide,
      'return_sampling_mask',
      `without a top_k below ${this.mostListed} (see its --max-logprobs), ${unless}`,
    );
    refuse(sampling.givenTokenIds.length > 0, 'return_sampling_mask', `with logprob_token_ids, ${unless}`);
  }

  /** The leg, with lists that are long enough to show its masks. */
  withLists(leg: Leg): Leg {
    const { sampling } = leg.submission;
    if (!this.listsMask(sampling)) return leg;
    const logprobs = Math.max(sampling.logprobs ?? 0, this.listLength(sampling));
    return { ...leg, submission: withSampling(leg.submission, { logprobs }) };
  }

  parameters({ temperature, topK }: v1.Sampling) {
    if (!this.all) return undefined;
    return temperature === 0 ? { temperature: 1, top_k: 1 } : { top_k: topK || EVERY_TOKEN };
  }

  /** The token with its mask, if that is wanted. `sent` is the engine's own. */
  added(token: SampledToken, sampling: v1.Sampling, sent: number[] | undefined): SampledToken {
    if (!wants(sampling, 'sampling_mask')) return token;
    const { logprob, alternatives = [] } = token;
    if (!this.listsMask(sampling)) return { ...token, mask: sent && { ids: sent, logprob } };
    const { tokenIds: ids, logprobs } = topLogprobs(alternatives, Infinity);
    if (ids.length >= this.listLength(sampling) && ids.length === new Map(alternatives).size) {
      throw new Refusal(
        'So many tokens tie at the edge of top_k that the engine did not list them all. Lower top_k.',
        'top_k',
      );
    }
    return { ...token, mask: { ids, logprob, logprobs } };
  }

  private listsMask(sampling: v1.Sampling): boolean {
    return wants(sampling, 'sampling_mask') && (!this.all || wants(sampling, 'sampling_mask_logprobs'));
  }

  /** vLLM keeps every token that ties with the last of the top k. */
  private listLength({ topK }: v1.Sampling): number {
    return Math.min(2 * topK + 8, this.mostListed);
  }
}
