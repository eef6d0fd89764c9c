"""Makes the built `jax_plugin/` a site directory, so that its .pth file and entry point apply."""

import os
import site

# abspath, unlike Path.resolve, does not follow the runfiles' link back into the checkout.
site.addsitedir(os.path.abspath(os.path.join(__file__, "../../../jax_plugin")))
