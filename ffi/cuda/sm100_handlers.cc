#include "cuda/handlers.h"

namespace jaxmma {

HandlerList sm100_handlers() { return {}; }

}  // namespace jaxmma
