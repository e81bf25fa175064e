// Every dialect. Each export adds one folder's routes to the server.
export { addChatRoutes } from './chat/routes.js';
export { addCompletionRoutes } from './completions/routes.js';
export { addMessageRoutes } from './messages/routes.js';
export { addResponseRoutes } from './responses/routes.js';
export { addScoreRoutes } from './score/routes.js';
export { addSglangRoutes } from './sglang/routes.js';
export { addSkyrlRoutes } from './skyrl/routes.js';
export { addVllmRoutes } from './vllm/routes.js';
