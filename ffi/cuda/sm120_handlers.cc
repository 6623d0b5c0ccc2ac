#include "cuda/handlers.h"

namespace jaxmma {

HandlerList sm120_handlers() { return {}; }

}  // namespace jaxmma
